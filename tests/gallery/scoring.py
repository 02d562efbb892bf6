"""The checker's verdict on an exhibit, in this process."""

import torch

from gradmark.correctness.case_check import check_case
from gradmark.correctness.checker.probe_runner import ProbeRunner
from gradmark.correctness.checker.registered import subject_for
from gradmark.correctness.reference import Reference
from gradmark.model.case import Case
from gradmark.model.findings import worst
from gradmark.model.probes import DEFAULT
from gradmark.model.records import Status
from gradmark.tensors.making import inputs_for


def examine(op, seed=0, probes=DEFAULT, implementation="it", params=None, device="cpu", **options):
    subject = subject_for(op, implementation, params or {}, torch.device(device), seed, **options)
    findings = ProbeRunner(subject, probes).findings()
    return worst(Status.OK, *(finding.status for finding in findings)), findings


def check_one_case(op, implementation, shape=(37, 23), dtype="float32", seed=0, **axes):
    """What `gradmark run` finds before it times the case."""
    inputs = inputs_for(op, Case(op.name, implementation, shape, dtype, **axes), seed)
    declared = op.implementations[implementation]
    return check_case(
        declared.function, Reference(op.reference, inputs, seed), op.gradient, declared
    )
