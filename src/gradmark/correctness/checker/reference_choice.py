"""Picks a reference from among implementations, where the user has given none."""

from dataclasses import dataclass

import torch

from gradmark.correctness.assertion import subject_of_function
from gradmark.correctness.checker.probe_runner import ProbeRunner
from gradmark.model.case import Case
from gradmark.model.errors import describe_exception
from gradmark.model.op import Function, Op
from gradmark.model.records import Status
from gradmark.tensors.inputs import bind_params, make_inputs

_PROBES = ("reference", "agreement")


@dataclass(frozen=True)
class ReferenceChoice:
    reference: Function
    faults: dict[str, tuple[Status, str]]  # of the implementations that were passed over

    @property
    def holds_for_other_shapes(self) -> bool:
        """One that raised here may only dislike this shape."""
        return all(status is Status.WRONG for status, _ in self.faults.values())


def choose_reference(op: Op, point: Case) -> ReferenceChoice:
    """The first whose gradient agrees with finite differences of its own values."""
    faults, params = {}, point.params.values
    for name, implementation in op.implementations.items():
        bound = bind_params(implementation.function, op, params)
        try:
            dtype, device = getattr(torch, point.dtype), torch.device(point.device)
            arguments = make_inputs(op, point.shape, params, dtype, device).fresh()
            # In a lambda, or a module's weights would become arguments that the others lack.
            subject = subject_of_function(
                lambda *x, f=bound: f(*x), tuple(arguments), None, op.gradient, 0
            )
            errors = [x for x in ProbeRunner(subject, _PROBES).findings() if x.severity == "error"]
        except Exception as error:
            faults[name] = Status.ERROR, describe_exception(error)
            continue
        if not errors:
            return ReferenceChoice(_ignoring_keywords(subject.reference), faults)
        faults[name] = errors[0].status, errors[0].message
    return ReferenceChoice(op.reference, faults)


def _ignoring_keywords(function: Function) -> Function:
    return lambda *arguments, **params: function(*arguments)
