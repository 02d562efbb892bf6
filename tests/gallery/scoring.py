"""The checker's verdict on an exhibit, in this process."""

import torch

from gradmark.correctness.checker.probe_runner import ProbeRunner
from gradmark.correctness.checker.registered import subject_for
from gradmark.model.findings import worst
from gradmark.model.probes import DEFAULT
from gradmark.model.records import Status


def examine(op, seed=0, probes=DEFAULT, implementation="it", params=None):
    subject = subject_for(op, implementation, params or {}, torch.device("cpu"), seed)
    findings = ProbeRunner(subject, probes).findings()
    return worst(Status.OK, *(finding.status for finding in findings)), findings
