"""Shapes, from the ways that people write them."""

import re
from typing import Any

Shape = tuple[int, ...]
MAX_DIMENSIONS = 64


def parse_shape(given: object) -> Shape:
    """A shape from [128, 1000], "128x1000" or 1000."""
    sizes: list[Any] = given if isinstance(given, list) else [given]
    if isinstance(given, str):
        # One kind of separator, and no leading zero, so "8x1,500" and "1,000" are refused.
        words = re.split(r"[xX×*]" if re.search("[xX×*]", given) else ",", given.strip(" ()[],"))
        numbers = all(re.fullmatch(r"\s*(0|[1-9][0-9_]{0,24})\s*", word) for word in words)
        sizes = [int(word.replace("_", "")) for word in words] if numbers else sizes
        sizes = [] if given == "scalar" else sizes
    sizes = [whole_number(size) for size in sizes]
    if len(sizes) > MAX_DIMENSIONS or not all(
        type(size) is int and 0 <= size < 2**63 for size in sizes
    ):
        raise ValueError(f'{given!r:.60} is not a shape; write [128, 1000] or "128x1000"')
    return tuple(sizes)


def shape_text(shape: Shape) -> str:
    return "x".join(map(str, shape)) or "scalar"


def whole_number(given: object) -> object:
    """1e6 and 2.0 as the integers that they are; anything else as it came."""
    return int(given) if isinstance(given, float) and given.is_integer() else given
