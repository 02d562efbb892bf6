"""Right in bfloat16, with as much rounding as eager torch has. No reference rounds on the way."""

import math

import torch
from torch.nn import functional

from gallery.kernels import labelled, widened
from gallery.parts import custom, normal, rms_norm, softmax, with_row_vector
from gradmark import Op

HALF = {}


def add(name, function, inputs=None, reference=None, **options):
    def exact(*arguments):
        return (reference or function)(*map(widened, arguments)).to(arguments[0].dtype)

    HALF[name] = op = Op(name, inputs=inputs or normal(1), reference=exact, **options)
    op.implementation("good", dtypes="bfloat16")(function)


def layer_norm(x, weight):
    centred = x - x.mean(-1, keepdim=True)
    return weight * centred / (centred.square().mean(-1, keepdim=True) + 1e-5).sqrt()


def heads(shape):
    return tuple(torch.randn(1, 2, shape[0], min(shape[1], 64)) for _ in "qkv")


def attention(q, k, v):
    is_future = torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool).triu(1)
    return softmax((q @ k.mT / math.sqrt(q.shape[-1])).masked_fill(is_future, -math.inf)) @ v


def two_layers(shape):
    width = shape[-1]
    return torch.randn(shape), torch.randn(width, 48) / width**0.5, torch.randn(48, 16) / 7


def tanh_gelu(x):
    return 0.5 * x * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).tanh())


add("tanh", torch.tanh)
add("tanh_saturated", torch.tanh, lambda shape: (4 * torch.randn(shape),))
add("sigmoid", torch.sigmoid)
add("gelu", tanh_gelu)
add("swiglu", lambda a, b: a * a.sigmoid() * b, normal(2))
add("scaled", lambda x: x * torch.tensor(0.1301, dtype=x.dtype))
add("softmax", softmax)
add(
    "softmax_unfused",
    lambda x: (e := (x - x.amax(-1, True)).exp()) / e.sum(-1, True),
    None,
    softmax,
)
add("softmax_peaked", softmax, lambda shape: (4 * torch.randn(shape),))
add("log_softmax", lambda x: x.log_softmax(-1))
add("logsumexp", lambda x: x.logsumexp(-1))
add("cross_entropy", functional.cross_entropy, labelled)
add("squared_error", lambda a, b: (a - b).square().mean(), normal(2))
add("rms_norm", rms_norm, with_row_vector)
add("layer_norm", layer_norm, with_row_vector)
add("cosine", lambda a, b: functional.cosine_similarity(a, b, -1), normal(2))
add("attention", attention, heads)
add(
    "fused_attention",
    lambda *qkv: functional.scaled_dot_product_attention(*qkv, is_causal=True),
    heads,
    attention,
)
add("relu_layers", lambda x, a, b: (x @ a).relu() @ b, two_layers)
add("gelu_layers", lambda x, a, b: functional.gelu(x @ a) @ b, two_layers)
add("running_sum", lambda x: x.cumsum(-1))
add("largest", lambda x: x.amax(-1), None, lambda x: x.max(-1).values)
add("sorted", lambda x: x.flip(-1).sort().values, None, lambda x: x.sort().values)
add("top_two", lambda x: softmax(x.topk(2).values))
add(
    "from_the_output",
    custom(torch.sigmoid, lambda g, x: g * (y := x.sigmoid()) * (1 - y)),
    None,
    torch.sigmoid,
)
