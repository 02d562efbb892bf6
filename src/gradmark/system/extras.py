"""Optional dependencies."""

import importlib
from typing import Any

from gradmark.model.errors import GradmarkError


def import_extra(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise GradmarkError(f"{error}; install it with: pip install 'gradmark[{extra}]'") from None
