"""torch's own pooling, where its windows are the ones asked for."""

import torch
from torch import Tensor

from .._common.choice import InapplicableError
from .geometry import Axis

_UNIT = Axis(1, 1, 1, 0, 0, 1, 1)


def pool(x: Tensor, axes: list[Axis], is_max: bool) -> tuple[Tensor, Tensor]:
    """The values keep torch's own backward."""
    _require_applicable(axes)
    shape = [*x.shape[: -len(axes)], *[axis.outputs for axis in axes]]
    axes = [_UNIT, *axes] if len(axes) == 1 else axes
    function = torch.nn.functional.max_pool2d if len(axes) == 2 else torch.nn.functional.max_pool3d
    values, winners = function(
        (x if is_max else -x).reshape([-1, 1, *[axis.size for axis in axes]]),
        [axis.window for axis in axes],
        [axis.stride for axis in axes],
        [axis.low for axis in axes],
        [axis.window_dilation for axis in axes],
        return_indices=True,
    )
    return (values if is_max else -values).reshape(shape), winners.reshape(shape)


def _require_applicable(axes: list[Axis]) -> None:
    if len(axes) > 3:
        raise InapplicableError("max_pool pools over the last 3 dimensions at most")
    for axis in axes:
        if axis.base_dilation != 1:
            raise InapplicableError("max_pool has no base dilation")
        if axis.low != axis.high or not 0 <= axis.low <= axis.window // 2:
            raise InapplicableError("max_pool pads both ends alike, by half a window at most")
        if axis.low and axis.window_dilation > axis.size:
            raise InapplicableError("max_pool cannot leave a window empty")
