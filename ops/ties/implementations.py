"""The reductions' implementations, the fastest first."""

from .._common import choice

LOADERS = {
    "cpp": choice.cpp(__file__),
    "numba": choice.numba("ties"),
    "masked_fill": None,
    "mask_multiply": None,
    "torch": None,
}
choose = choice.chooser(LOADERS)
