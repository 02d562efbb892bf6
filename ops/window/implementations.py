"""The window ops' implementations, the fastest first."""

from .._common import choice

LOADERS = {
    "cpp": choice.cpp(__file__),
    "numba": choice.numba("window"),
    "eager": None,
    "max_pool": None,
}
choose = choice.chooser(LOADERS)
