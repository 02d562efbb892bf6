"""One forward and one backward, with all that can be done beforehand left out of them."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from gradmark.model.op import Function
from gradmark.tensors.cotangents import draw_blocks, fill
from gradmark.tensors.inputs import Inputs
from gradmark.tensors.leaves import as_complex, as_plain, as_real, may_be_lazy, unusual_kind
from gradmark.tensors.results import tensors_in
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
        self.reads_results = False  # for a tensor subclass, whose work may wait until then

    def forward(self) -> Any:
        returned = self._function(*self._arguments)
        if self.reads_results:
            read_lazy(returned)
        return returned

    def backward(self, outputs: Any) -> object:
        if not self.getters or not self._variables:
            return None
        ends = outputs if isinstance(outputs, Tensor) else [get(outputs) for get in self.getters]
        gradients = torch.autograd.grad(ends, self._variables, self.cotangents, allow_unused=True)
        if self.reads_results:
            read_lazy(gradients)
        return gradients


def read_lazy(returned: object) -> bool:
    """Reads each result that may not have been computed yet. False if there is none."""
    return bool([as_plain(x) for x, _ in tensors_in(returned) if may_be_lazy(x)])


class CotangentBuffers:
    """In each output's own form, so that backward has nothing to convert."""

    def __init__(self, outputs: Sequence[Tensor], dtype: torch.dtype, seed: int) -> None:
        blanks = [as_real(torch.empty(x.shape, dtype=x.dtype, device="meta")) for x in outputs]
        self.dense = [
            torch.empty(blank.shape, dtype=blank.dtype, device=output.device)
            for blank, output in zip(blanks, outputs, strict=True)
        ]
        self._blocks = [
            block.to(buffer)
            for block, buffer in zip(draw_blocks(blanks, dtype, seed), self.dense, strict=True)
            if block is not None
        ]
        self._are_complex = [x.is_complex() for x in outputs]
        self._masks = [x.detach() if unusual_kind(x) else None for x in outputs]

    def filled(self, factor: float) -> list[Tensor]:
        cotangents = []
        for buffer, block, is_complex, mask in zip(
            self.dense, self._blocks, self._are_complex, self._masks, strict=True
        ):
            if buffer.numel() == len(block):
                torch.mul(block, factor, out=buffer.view(-1))
            else:
                fill(buffer, block * factor)
            cotangent = as_complex(buffer) if is_complex else buffer
            cotangents.append(cotangent if mask is None else cotangent.sparse_mask(mask))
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
