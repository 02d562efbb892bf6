"""The reference's results on some inputs, and on inputs very near them."""

from functools import cached_property

import torch
from torch import Tensor

from gradmark.model.op import Function
from gradmark.tensors.inputs import (
    Cotangents,
    Evaluation,
    Inputs,
    call_forward,
    make_cotangents,
)

# The outputs and then the gradients, each flat and in float64, with zeros for a missing gradient.
Answer = list[Tensor]


def flatten(evaluation: Evaluation, inputs: Inputs) -> Answer:
    gradients = (
        torch.zeros_like(variable) if gradient is None else gradient
        for gradient, variable in zip(evaluation.gradients, inputs.variables, strict=True)
    )
    tensors = (*evaluation.outputs, *gradients)
    return [tensor.detach().to_dense().cpu().double().reshape(-1) for tensor in tensors]


def finite_or_zero(tensor: Tensor) -> Tensor:
    return tensor.nan_to_num(0.0, 0.0, 0.0)


def largest(tensor: Tensor) -> float:
    """The largest finite magnitude; 0 if there is none."""
    return float(finite_or_zero(tensor).abs().max()) if tensor.numel() else 0.0


class Reference:
    def __init__(
        self, function: Function, inputs: Inputs, seed: int, cotangents: Cotangents | None = None
    ) -> None:
        self.function = function
        self.inputs = inputs
        self.seed = seed
        self.wide = inputs.for_reference()
        call = call_forward(function, self.wide)
        self.cotangents = cotangents or make_cotangents(call.outputs, inputs.dtype, seed)
        self.evaluation = call.finish(self.cotangents)
        self.answer = flatten(self.evaluation, inputs)

    @property
    def is_uninformative(self) -> bool:
        """Whether no gradient could be told from any other, because the true one is not finite."""
        gradients = self.answer[len(self.evaluation.outputs) :]
        limit = torch.finfo(self.inputs.dtype).max
        return any(len(each) and not (each.abs() <= limit).any() for each in gradients)

    @cached_property
    def narrow(self) -> Evaluation | None:
        """The reference run in the case's own dtype, if it can be."""
        return self._evaluate(self.inputs.for_reference(self.inputs.dtype), self.cotangents)

    def at(self, inputs: Inputs, cotangents: Cotangents | None = None) -> Answer | None:
        """The answer on nearby inputs; None if they are outside the reference's domain."""
        evaluation = self._evaluate(inputs, cotangents or self.cotangents)
        return flatten(evaluation, inputs) if evaluation else None

    def _evaluate(self, inputs: Inputs, cotangents: Cotangents) -> Evaluation | None:
        try:
            return call_forward(self.function, inputs).finish(cotangents)
        except Exception:
            return None


def nudge_keeping_ties(values: Tensor, size: float, seed: int) -> Tensor:
    """Move each value by up to `size` of itself, as a function of the value alone.

    Equal values stay equal. Multiples of 1/4 stay put, since kinks and masks sit on them.
    """
    values = values.double().contiguous()
    bits = values.abs().view(torch.int64)
    for _ in range(2):
        bits = (bits ^ (bits >> 29)) * (0x2545F4914F6CDD1D + 2 * 0x9E3779B9 * (seed % 2**20))
    is_round = ((values * 4).frac() == 0) & (values.abs() <= 256)
    return torch.where(is_round, values, values * (1 + size * (bits.double() / 2.0**63)))
