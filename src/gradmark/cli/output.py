"""JSON on stdout."""

import json
import math
from collections.abc import Iterable, Mapping
from typing import Any


def print_json(items: Iterable[Mapping[str, Any]]) -> None:
    print(json.dumps(_strict(list(items)), indent=2, allow_nan=False))


def _strict(value: Any) -> Any:
    """JSON has no infinity or NaN."""
    if isinstance(value, Mapping):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
