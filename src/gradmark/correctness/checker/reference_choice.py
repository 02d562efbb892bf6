"""Picks a reference from among implementations, where the user has given none."""

from dataclasses import dataclass, replace

from gradmark.correctness.checker.given import subject_of_function
from gradmark.correctness.checker.probe_runner import ProbeRunner
from gradmark.model.case import Case
from gradmark.model.errors import describe_exception
from gradmark.model.op import Op
from gradmark.model.records import Status
from gradmark.tensors.inputs import Callee
from gradmark.tensors.making import bind_params, inputs_for

_PROBES = ("reference", "agreement")


@dataclass(frozen=True)
class ReferenceChoice:
    reference: Callee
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
            inputs = replace(inputs_for(op, replace(point, implementation=name), 0), shape=None)
            subject = subject_of_function(bound, inputs, None, op.gradient)
            errors = [x for x in ProbeRunner(subject, _PROBES).findings() if x.severity == "error"]
        except Exception as error:
            faults[name] = Status.ERROR, describe_exception(error)
            continue
        if not errors:
            return ReferenceChoice(subject.reference, faults)
        faults[name] = errors[0].status, errors[0].message
    return ReferenceChoice(bind_params(op.reference, op, params), faults)
