"""Which implementations each surrogate has, the fastest first."""

from .._common import choice

FLOOR = 1e-9  # keeps a denominator from 0; csrc/bindings.cpp has it too

_FUSED = {"cpp": choice.cpp(__file__)}
_TORCH: dict[str, choice.Loader] = {"eager": None, "compiled": None}
# Only where the backward is some function's gradient. Otherwise its own derivative would be wrong.
_PLAIN = {"straight_through": None}

LOADERS: dict[str, dict[str, choice.Loader]] = {
    "min_first": _TORCH | _PLAIN,
    "min_both": _TORCH | _PLAIN,
    "max_split": _FUSED | _TORCH | _PLAIN,
    "max_proportional": _FUSED | _TORCH,
    "gauss_max": _FUSED | _TORCH | _PLAIN | {"triton": choice.Triton("surrogate")},
    "amin_broadcast": _TORCH | _PLAIN,
    "amax_broadcast": _TORCH | _PLAIN,
    "amax_proportional": _FUSED | _TORCH,
    "amax_proportional_unclamped": _FUSED | _TORCH,
    "normalize_gradient": _FUSED | _TORCH,
}
# Every surrogate's kernels are among gauss_max's.
load = choice.chooser(LOADERS["gauss_max"])
CHOOSERS = {name: choice.chooser(loaders) for name, loaders in LOADERS.items()}
