"""`piecewise_linear`'s implementations, the fastest first."""

from .._common import choice

_load_aten = choice.cpp(__file__, "aten.cpp")
LOADERS = {
    "cpp": choice.cpp(__file__),
    "numba": choice.numba("piecewise"),
    "eager": None,
    "autograd": None,
    "compiled": None,
    "recompute": None,
    "cpp_lean": _load_aten,
    "cpp_aten": _load_aten,
    "triton": choice.Triton("piecewise"),
}
choose = choice.chooser(LOADERS)
