"""Two classes from one factory, called alike. The second is wrong."""

import torch


def make(factor):
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x

        @staticmethod
        def backward(ctx, grad):
            return factor * ctx.saved_tensors[0] * grad

    return Square


torch.manual_seed(0)
weight = torch.randn(8, requires_grad=True)
optimizer = torch.optim.SGD([weight], lr=0.01)
for _ in range(5):
    optimizer.zero_grad()
    (make(2).apply(weight) + make(3).apply(weight)).sum().backward()
    optimizer.step()
