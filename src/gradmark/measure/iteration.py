"""One forward and one backward, with all that can be done beforehand left out of them."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from gradmark.model.op import Function
from gradmark.tensors.calls import make_cotangents
from gradmark.tensors.inputs import Inputs
from gradmark.tensors.leaves import as_complex, as_real, unusual_kind
from gradmark.tensors.structure import Target


class Iteration:
    def __init__(
        self,
        function: Function,
        inputs: Inputs,
        leaves: Sequence[Any],
        modules: dict[int, nn.Module],
    ) -> None:
        """`modules` holds those that earlier iterations have built, and gets the new ones."""
        self.leaves = [_native(inputs, position, leaf) for position, leaf in enumerate(leaves)]
        given = [inputs.natural(position, leaf) for position, leaf in enumerate(self.leaves)]
        # The edge of a writable tensor is taken now, since writing to it gives it another.
        self._variables: list[Any] = [
            get_gradient_edge(given[position]) if given[position].grad_fn else given[position]
            for position in inputs.differentiated
        ]
        target = Target(given, inputs.device, inputs.cast_to, modules)
        self._arguments, keywords = inputs.structure.build(target)
        self._function = partial(function, **keywords) if keywords else function
        if inputs.autocast:
            self._function = partial(_under_autocast, inputs, self._function)
        self.getters: Sequence[Callable[[Any], Tensor]] = ()  # of the results with a gradient
        self.cotangents: Sequence[Tensor] = ()

    def forward(self) -> Any:
        return self._function(*self._arguments)

    def backward(self, outputs: Any) -> object:
        if not self.getters or not self._variables:
            return None
        ends = outputs if isinstance(outputs, Tensor) else [get(outputs) for get in self.getters]
        return torch.autograd.grad(ends, self._variables, self.cotangents, allow_unused=True)


def cotangents_like(outputs: Sequence[Tensor], dtype: torch.dtype, seed: int) -> list[Tensor]:
    """In each output's own form, so that backward has nothing to convert."""
    blanks = [as_real(torch.empty(x.shape, dtype=x.dtype, device="meta")) for x in outputs]
    cotangents = []
    for output, blank, drawn in zip(
        outputs, blanks, make_cotangents(blanks, dtype, seed), strict=True
    ):
        assert drawn is not None
        cotangent = drawn.to(output.device, blank.dtype)
        cotangent = as_complex(cotangent) if output.is_complex() else cotangent
        cotangents.append(
            cotangent.sparse_mask(output.detach()) if unusual_kind(output) else cotangent
        )
    return cotangents


def _native(inputs: Inputs, position: int, leaf: Any) -> Any:
    """A complex leaf as such, so that backward does not go through its real view."""
    if not inputs.structure.leaves[position].is_complex or leaf.is_complex():
        return leaf
    native = as_complex(leaf.detach()).detach().requires_grad_(leaf.requires_grad)
    return nn.Parameter(native, leaf.requires_grad) if isinstance(leaf, nn.Parameter) else native


def _under_autocast(inputs: Inputs, function: Function, *arguments: Any) -> Any:
    with inputs.casting():
        return function(*arguments)
