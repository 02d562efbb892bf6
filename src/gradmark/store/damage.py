"""Turns whatever goes wrong in reading a stored run into one clear error."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa

from gradmark.model.errors import GradmarkError

_DAMAGE = (OSError, ValueError, LookupError, TypeError, ArithmeticError, RecursionError)


@contextmanager
def reading(folder: Path) -> Iterator[None]:
    try:
        yield
    except PermissionError as error:
        raise GradmarkError(f"cannot read {folder}: {error.strerror}") from None
    except (*_DAMAGE, pa.ArrowException) as error:
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:200]
        raise GradmarkError(f"{folder} is damaged, or is not a run ({cause})") from None
