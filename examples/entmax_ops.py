"""entmax's functions, each against plain torch code for its formula. Needs `pip install entmax`."""

import entmax
import torch

from gradmark import Op


def solve(x, alpha):
    """p = [(α − 1)·x − τ]₊ ^ (1 / (α − 1)), with Σp = 1 (Peters, Niculae and Martins, 2019)."""
    z, power = (alpha - 1) * x, 1 / (alpha - 1)
    tau = z.detach().amax(-1, keepdim=True) - 1
    for _ in range(25):  # Newton's method, which autograd can follow
        gap = (z - tau).relu()
        slope = power * (gap if power == 2 else gap > 0).sum(-1, keepdim=True)
        tau = tau + (gap.pow(power).sum(-1, keepdim=True) - 1) / slope
    return (z - tau).relu().pow(power)


for name, alpha, exact in [("sparsemax", 2, entmax.sparsemax), ("entmax15", 1.5, entmax.entmax15)]:
    op = Op(name, inputs=torch.randn, reference=lambda x, a=alpha: solve(x, a), dims=("N", "K"))
    op.implementation("sort")(exact)
    op.implementation("top_k")(lambda x, exact=exact: exact(x, k=16))
    op.implementation("bisect")(lambda x, alpha=alpha: entmax.entmax_bisect(x, alpha))
