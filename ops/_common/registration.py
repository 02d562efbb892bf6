"""Registers a library function's implementations with its op."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from gradmark import Op

from .choice import Loader, devices_of


def register(
    op: Op, function: Callable[..., Any], loaders: Mapping[str, Loader], *names: str
) -> None:
    """Each is measured through the public function, so that its checks and casts count too."""

    def load(name: str) -> Callable[..., Any]:
        if loader := loaders[name]:
            loader()
        return partial(function, implementation=name)

    for name in names:
        op.implementation(
            name,
            devices=devices_of(loaders[name]),
            requires=name if name in ("numba", "triton") else (),
            lazy=True,
        )(partial(load, name))
