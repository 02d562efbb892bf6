"""A small model with three hand-written backward passes, of which one has a fault."""

import torch
from torch import nn


class RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        scale = (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt()
        ctx.save_for_backward(x * scale, scale, weight)
        return x * scale * weight

    @staticmethod
    def backward(ctx, grad_output):
        unit, scale, weight = ctx.saved_tensors
        weighted = grad_output * weight
        along = (weighted * unit).mean(-1, keepdim=True)
        return scale * (weighted - unit * along), (grad_output * unit).sum(0)


class Swish(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x.sigmoid()

    @staticmethod
    def backward(ctx, grad_output):
        (x,) = ctx.saved_tensors
        return grad_output * x.sigmoid()  # the fault: x * sigmoid'(x) is missing


class Quantise(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return (16 * x).round() / 16

    @staticmethod
    def backward(ctx, grad_output):
        return grad_output


torch.manual_seed(0)
first, second, weight = nn.Linear(64, 256), nn.Linear(256, 10), nn.Parameter(torch.ones(256))
optimizer = torch.optim.SGD([*first.parameters(), *second.parameters(), weight], lr=0.1)
for _ in range(10_000):
    x, labels = torch.randn(128, 64), torch.randint(10, (128,))
    hidden = Quantise.apply(Swish.apply(RMSNorm.apply(first(x), weight)))
    loss = nn.functional.cross_entropy(second(hidden), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
