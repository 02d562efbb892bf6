"""The ops that `gradmark calibrate` measures. This file is copied into each side's `ops/`.

Each is a chain of equal steps, so that one more in twenty is 5% more work, forward and backward.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from gradmark import Op

STEPS: dict[str, Callable[[Tensor], Tensor]] = {
    "overhead": torch.neg,
    "elementwise": torch.tanh,
    "matmul": lambda x: x @ torch.eye(len(x), dtype=x.dtype, device=x.device),
    "softmax": lambda x: x.log_softmax(-1),
}
REPEATS = {"overhead": 100, "elementwise": 20, "matmul": 20, "softmax": 20}


def chain(name: str, extra: float, x: Tensor) -> Tensor:
    for _ in range(round(REPEATS[name] * (1 + extra))):
        x = STEPS[name](x)
    return x


if (setting := Path(__file__).with_name("extra.txt")).exists():
    for name in STEPS:
        function = partial(chain, name, float(setting.read_text()))
        op = Op(name, inputs=lambda shape: (torch.randn(shape),), reference=function)
        op.implementation("chain")(function)
