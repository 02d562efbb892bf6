"""A backward that forgets grad_output. Find it with `gradmark check examples/dropped_cotangent.py`.

Comparing `.sum().backward()` with the reference passes, since that sends a grad_output of ones.
"""

from typing import Any

import torch
from torch import Tensor

from gradmark import Op

leaky = Op(
    "leaky",
    inputs=lambda shape: (torch.randn(shape), torch.rand(1, 1), 1 + torch.rand(1, 1)),
    reference=lambda x, negative, positive: x * torch.where(x >= 0, positive, negative),
)


class Leaky(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, negative: Tensor, positive: Tensor, has_bug: bool) -> Tensor:
        ctx.save_for_backward(x, negative, positive)
        ctx.has_bug = has_bug
        return x * torch.where(x >= 0, positive, negative)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        x, negative, positive = ctx.saved_tensors
        slope = torch.where(x >= 0, positive, negative)
        return (
            slope if ctx.has_bug else g * slope,
            torch.where(x >= 0, 0, g * x).sum_to_size(negative.shape),
            torch.where(x >= 0, g * x, 0).sum_to_size(positive.shape),
            None,
        )


leaky.implementation("forgetful")(lambda *inputs: Leaky.apply(*inputs, True))
leaky.implementation("mended")(lambda *inputs: Leaky.apply(*inputs, False))
