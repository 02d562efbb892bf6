"""⟨Jt, g⟩ = ⟨t, Jᵀg⟩ must hold for each way that the implementation has of giving Jt."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.autograd import forward_ad

from gradmark.correctness.checker.differences import contradiction
from gradmark.correctness.checker.evidence import is_at_a_pole
from gradmark.correctness.checker.subject import Subject
from gradmark.correctness.checker.trial import Fault, NoEvidenceError, Trial, in_implementation
from gradmark.correctness.probes.kinks import DERIVATIONS
from gradmark.correctness.reference import Reference
from gradmark.tensors.calls import call_forward, fresh_cotangents, pull_back, seed_forward
from gradmark.tensors.cotangents import Cotangents, make_cotangents
from gradmark.tensors.inputs import Callee, Inputs
from gradmark.tensors.leaves import is_floating
from gradmark.tensors.transpose import linear_transpose

Push = Callable[[Callee, Inputs, Cotangents], Sequence[Tensor | None]]
_CAUSE = "the JVP and the VJP are different maps, as when each breaks ties in its own way"


def _by_forward_mode(function: Callee, inputs: Inputs, tangents: Cotangents) -> Cotangents:
    arguments = inputs.fresh()
    with forward_ad.dual_level():
        for position, tangent in zip(inputs.differentiated, tangents, strict=True):
            primal = arguments[position].detach().contiguous()
            arguments[position] = forward_ad.make_dual(primal, tangent.to(primal, copy=True))  # type: ignore[union-attr]
        seed_forward(inputs)
        return tuple(
            forward_ad.unpack_dual(y).tangent for y in inputs.apply(function, arguments).tensors
        )


def _by_transposing(function: Callee, inputs: Inputs, tangents: Cotangents) -> Cotangents:
    call = call_forward(function, inputs)
    ends = [output for output in call.outputs if is_floating(output)]

    def backward(cotangents: Cotangents) -> Cotangents:
        return pull_back(ends, call.variables, cotangents, create_graph=True)

    # Nothing flows back through a backward that is not differentiable, which is no JVP of zero.
    pushed = linear_transpose(backward, tuple(ends))(fresh_cotangents(tangents, call.variables))[0]
    if not any(each.any() for each in pushed):
        raise NoEvidenceError("backward cannot be transposed")
    remaining = iter(pushed)
    return tuple(next(remaining) if is_floating(output) else None for output in call.outputs)


def _products(first: Sequence[Tensor | None], second: Sequence[Tensor | None]) -> Tensor:
    pairs = [(a, b) for a, b in zip(first, second, strict=True) if a is not None and b is not None]
    terms = [(a.detach().to_dense().cpu().double() * b.cpu().double()).flatten() for a, b in pairs]
    return torch.cat([torch.zeros(1), *terms])


def _rounding(dtype: torch.dtype, in_epsilons: float) -> float:
    """Half-precision kernels accumulate in float32, so their sums earn no such allowance."""
    return (16 if dtype.itemsize <= 2 else in_epsilons) * torch.finfo(dtype).eps


def _gap(
    push: Push, function: Callee, inputs: Inputs, cotangents: Cotangents, least: float
) -> str | None:
    tangents = make_cotangents(inputs.variables, inputs.dtype, inputs.seed + 7)
    left = _products(push(function, inputs, tangents), cotangents)
    right = _products(call_forward(function, inputs).finish(cotangents).gradients, tangents)
    size = float(left.norm() + right.norm() + 1e-6 * _products(cotangents, cotangents).sum().sqrt())
    allowed = max(least, _rounding(inputs.coarsest_dtype, 1e4)) * size
    if not abs(float(left.sum() - right.sum())) > allowed:
        return None
    return f"⟨Jt, g⟩ is {float(left.sum()):.6g}, and ⟨t, Jᵀg⟩ is {float(right.sum()):.6g}"


def trials(subject: Subject) -> Iterator[Trial]:
    def cotangents_for(tied: Inputs) -> Cotangents:
        reference = subject.oracle(tied).reference
        if is_at_a_pole(reference, subject.usual):
            raise NoEvidenceError("the op has no derivative of any kind here")
        return reference.cotangents

    def run(push: Push, derive: Callable[[Inputs], Inputs], inputs: Inputs) -> Fault | None:
        inputs = derive(inputs)
        cotangents = cotangents_for(inputs)
        least = max(
            1e-5, 4 * subject.tolerance_for(inputs), _rounding(subject.usual.precision, 1e3)
        )
        with in_implementation("forward mode" if push is _by_forward_mode else "a second backward"):
            gap = _gap(push, subject.function, inputs, cotangents, least)
        return Fault(gap, inputs, cotangents) if gap else None

    def by_differences(inputs: Inputs) -> Fault | None:
        """A tie among constants leaves the op smooth, whichever way it is broken."""
        tied = DERIVATIONS["ties in the constants too"](inputs).with_variables(inputs.variables)
        cotangents = cotangents_for(tied)
        with in_implementation("forward"):
            return contradiction(
                Reference(subject.function, tied, inputs.seed, cotangents),
                subject.tolerance_for(inputs),
            )

    if subject.contract == "surrogate" or not subject.usual.inputs.differentiated:
        return  # its backward need not be linear, nor have anything to do with its forward
    derivations = {"": lambda inputs: inputs}
    derivations |= {name: DERIVATIONS[name] for name in ("two-way ties", "multiples of 1/2")}
    for push in (_by_forward_mode, _by_transposing):
        for label, derive in derivations.items():
            yield Trial(label, partial(run, push, derive), "warning", _CAUSE, may_refuse=True)
    usual = subject.usual.inputs
    has_constants = sum(map(is_floating, usual.leaves)) > len(usual.variables)
    if has_constants and usual.dtype == torch.float64 and usual.device.type == "cpu":
        yield Trial("ties in the constants", by_differences, cause=_CAUSE, may_refuse=True)
