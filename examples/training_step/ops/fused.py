"""Three ops as a training step has them: a module in bfloat16, a loss in place, and dropout."""

import torch
from torch import nn
from torch.autograd.function import once_differentiable
from torch.nn import functional

from gradmark import Op

DROPPED = 0.1


def widened(x):
    return x.to(torch.promote_types(x.dtype, torch.float32))


# A module among the inputs. Since `inputs` takes the dtype, the weight stays in float32.
def norm_inputs(shape, dtype):
    module = nn.RMSNorm(shape[-1], eps=1e-6)
    nn.init.normal_(module.weight, 1, 0.2)
    return {"x": torch.randn(shape, dtype=dtype), "norm": module}


def plain_norm(x, norm):
    wide = widened(x)
    return functional.rms_norm(wide, x.shape[-1:], norm.weight.to(wide), norm.eps).to(x.dtype)


class FusedNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, epsilon):
        scale = (widened(x).square().mean(-1, keepdim=True) + epsilon).rsqrt()
        ctx.save_for_backward(x, weight, scale)
        return (x * scale * weight).to(x.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx, cotangent):
        x, weight, scale = ctx.saved_tensors
        unit, pulled = x * scale, widened(cotangent) * weight
        gradient = scale * (pulled - unit * (pulled * unit).mean(-1, keepdim=True))
        return gradient, (cotangent * unit).sum((0, 1)), None


norm = Op("norm", inputs=norm_inputs, reference=plain_norm, dims=("B", "S", "D"))
norm.implementation("eager")(plain_norm)
norm.implementation("fused")(lambda x, norm: FusedNorm.apply(x, norm.weight, norm.eps))


# A float32 loss from bfloat16 logits. To save memory, the logits become their own gradient.
def loss_inputs(shape):
    return {"logits": torch.randn(shape), "labels": torch.randint(shape[1], shape[:1])}


def plain_loss(logits, labels):
    return functional.cross_entropy(widened(logits), labels)


class FusedLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits, labels):
        logs = widened(logits).log_softmax(-1)
        loss = functional.nll_loss(logs, labels)
        gradient = logs.exp_()
        gradient[torch.arange(len(labels)), labels] -= 1
        ctx.save_for_backward(logits.detach().copy_(gradient / len(labels)))
        return loss

    @staticmethod
    @once_differentiable
    def backward(ctx, cotangent):
        return ctx.saved_tensors[0] * cotangent, None


loss = Op("loss", inputs=loss_inputs, reference=plain_loss, dims=("tokens", "vocabulary"))
loss.implementation("eager")(plain_loss)


@loss.implementation("fused", mutates=["logits"])
def fused_loss(logits, labels):
    return FusedLoss.apply(logits, labels)


# Dropout that saves a seed in place of its mask, and so draws other numbers than the reference.
def kept(like, seed):
    generator = torch.Generator(like.device).manual_seed(seed)
    return torch.rand(like.shape, generator=generator, device=like.device) >= DROPPED


class SeededDropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.seed = int(torch.randint(2**31, ()))
        return x * kept(x, ctx.seed) / (1 - DROPPED)

    @staticmethod
    def backward(ctx, cotangent):
        return cotangent * kept(cotangent, ctx.seed) / (1 - DROPPED)


dropout = Op("dropout", inputs=torch.randn, reference=lambda x: functional.dropout(x, DROPPED))
dropout.implementation("eager")(dropout.reference)
dropout.implementation("seeded")(SeededDropout.apply)
