"""A published package's functions, two faults and two surrogates, in a loop without an end."""

import torch
from entmax import entmax15, entmax_bisect, sparsemax_loss
from torch import nn


class Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * torch.sigmoid(x)

    @staticmethod
    def backward(ctx, g):
        (x,) = ctx.saved_tensors
        return g * torch.sigmoid(x)


gate = Gate.apply


@torch.library.custom_op("mine::cube", mutates_args=())
def cube(x: torch.Tensor) -> torch.Tensor:
    return x**3


def setup(ctx, inputs, output):
    ctx.save_for_backward(inputs[0])


def back(ctx, g):
    return 3.09 * g * ctx.saved_tensors[0] ** 2


cube.register_autograd(back, setup_context=setup)


class Round(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        s = x.abs().max() / 127
        return (x / s).round() * s

    @staticmethod
    def backward(ctx, g):
        return g


class Rev(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, a):
        ctx.a = a
        return x.view_as(x)

    @staticmethod
    def backward(ctx, g):
        return -ctx.a * g, None


torch.manual_seed(0)
a, b = nn.Linear(32, 64), nn.Linear(64, 10)
opt = torch.optim.SGD([*a.parameters(), *b.parameters()], lr=0.1)
data = torch.utils.data.DataLoader(
    torch.utils.data.TensorDataset(torch.randn(1000, 32), torch.randint(10, (1000,))),
    16,
    num_workers=2,
)
while True:
    for x, y in data:
        h = gate(a(x))
        h = Rev.apply(Round.apply(h), 0.5)
        h = (
            entmax15(h, -1)
            + entmax_bisect(h, 1.3)
            + 0.1 * cube(h)
            + entmax_bisect(h, 1.5, n_iter=20)
        )
        loss = sparsemax_loss(b(h), y).mean()
        opt.zero_grad()
        loss.backward()
        opt.step()
        print("loss", loss.item())
