"""Classes from one factory, called alike. The last is wrong."""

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
factors = 2, torch.tensor(2.0), torch.tensor(3.0)
for _ in range(5):
    optimizer.zero_grad()
    sum(make(factor).apply(weight) for factor in factors).sum().backward()
    optimizer.step()
