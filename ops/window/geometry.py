"""Where the windows lie: the geometry of XLA's ReduceWindow."""

import operator
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

Sizes = Sequence[int] | int | None
Padding = Sequence[Sequence[int]] | str | None
LARGEST = 2**31  # with this bound on every entry, no position can overflow 64 bits


class Axis(NamedTuple):
    size: int
    window: int
    stride: int
    low: int
    high: int
    base_dilation: int
    window_dilation: int

    @property
    def span(self) -> int:
        """From a window's first tap to its last."""
        return (self.window - 1) * self.window_dilation + 1

    @property
    def padded_size(self) -> int:
        return max((self.size - 1) * self.base_dilation + 1, 0) + self.low + self.high

    @property
    def outputs(self) -> int:
        return max((self.padded_size - self.span) // self.stride + 1, 0)

    @property
    def is_padded(self) -> bool:
        return self.low != 0 or self.high != 0 or self.base_dilation != 1


def pooled_axes(
    shape: Sequence[int],
    window: Sizes,
    strides: Sizes,
    padding: Padding,
    base_dilation: Sizes,
    window_dilation: Sizes,
) -> list[Axis]:
    """The last dimensions, from the first that pools. Those before them are a batch."""
    if window is None:
        raise TypeError("window must be a sequence of integers, not None")
    rank = len(shape)
    # torch.jit.trace gives sizes as tensors. `routing` refuses a traced call with other sizes.
    shape = [int(size) if isinstance(size, Tensor) else size for size in shape]
    windows, steps = _sizes("window", window, rank), _sizes("strides", strides, rank)
    bases = _sizes("base_dilation", base_dilation, rank)
    spacings = _sizes("window_dilation", window_dilation, rank)
    spans = [(size - 1) * spacing + 1 for size, spacing in zip(windows, spacings, strict=True)]
    pads = _pads(padding, shape, spans, steps)
    axes = [
        Axis(shape[dim], windows[dim], steps[dim], *pads[dim], bases[dim], spacings[dim])
        for dim in range(rank)
    ]
    while len(axes) > 1 and axes[0].window == axes[0].stride == 1 and not axes[0].is_padded:
        axes = axes[1:]
    return axes


def flattened(axes: Sequence[Axis]) -> list[int]:
    """As kernels take them: the fields of each axis in turn."""
    return [field for axis in axes for field in axis]


def unflattened(fields: Sequence[int]) -> list[Axis]:
    count = len(Axis._fields)
    return [Axis(*fields[start : start + count]) for start in range(0, len(fields), count)]


def _integers(name: str, given: object, count: int, what: str) -> list[int]:
    if not isinstance(given, tuple | list):
        raise TypeError(f"{name} must be a sequence of integers, not {given!r}")
    if len(given) != count:
        raise ValueError(f"{name} needs {what} ({count}), and has {len(given)}")
    if not all([hasattr(entry, "__index__") for entry in given]):
        raise TypeError(f"{name} must hold integers, not {given!r}")
    entries = [operator.index(entry) for entry in given]
    if not all([-LARGEST < entry < LARGEST for entry in entries]):
        raise ValueError(f"{name} must stay below 2**31, not {given!r}")
    return entries


def _sizes(name: str, given: Sizes, rank: int) -> list[int]:
    if given is None:
        return [1] * rank
    listed = [given] if hasattr(given, "__index__") else given
    entries = _integers(name, listed, rank, "one entry for each dimension")
    if not all([entry >= 1 for entry in entries]):
        raise ValueError(f"every entry of {name} must be at least 1, not {given!r}")
    return entries


def _pads(
    padding: Padding, shape: Sequence[int], spans: list[int], strides: list[int]
) -> list[tuple[int, int]]:
    if padding is None or (isinstance(padding, str) and padding.lower() == "valid"):
        return [(0, 0)] * len(shape)
    if isinstance(padding, str) and padding.lower() == "same":
        # ceil(size / stride) outputs. As in JAX, base dilation is not counted.
        totals = [
            max((size - 1) // stride * stride + span - size, 0) if size else 0
            for size, span, stride in zip(shape, spans, strides, strict=True)
        ]
        return [(total // 2, total - total // 2) for total in totals]
    if not isinstance(padding, tuple | list) or len(padding) != len(shape):
        raise ValueError(
            f'padding must be "valid", "same" or {len(shape)} (low, high) pairs, not {padding!r}'
        )
    pairs = [_integers("a padding pair", pair, 2, "low and high") for pair in padding]
    return [(pair[0], pair[1]) for pair in pairs]
