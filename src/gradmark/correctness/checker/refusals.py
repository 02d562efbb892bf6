"""Tells an implementation that rejects an input on purpose from one that fails on it."""

import dis
import re

from gradmark.model.errors import UnavailableError

_DECLINING = re.compile(
    r"must be|must have|only (support|accept|work|take)|not (yet |currently )?(support|implement)"
    r"|unsupported|requires? |expected .*contiguous",
    re.IGNORECASE,
)


def is_deliberate(error: Exception) -> bool:
    """Raised by the op's own `raise` or `assert`, or worded as a limit, as C++ checks are."""
    if isinstance(error, UnavailableError | NotImplementedError):
        return True
    trace = error.__traceback__
    while trace and trace.tb_next:
        trace = trace.tb_next
    if trace and dis.opname[trace.tb_frame.f_code.co_code[trace.tb_lasti]] == "RAISE_VARARGS":
        module = trace.tb_frame.f_globals.get("__name__", "")
        if not module.startswith(("torch.", "numpy.")):
            return True
    return bool(_DECLINING.search(str(error)))
