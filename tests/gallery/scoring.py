"""The checker's verdict on an exhibit, in this process."""

import torch

from gradmark.instruments.checking.examination import Examination
from gradmark.instruments.checking.registered import subject_for
from gradmark.instruments.probes import DEFAULT
from gradmark.vocabulary.findings import worst
from gradmark.vocabulary.records import Status


def examine(op, seed=0, probes=DEFAULT, implementation="it", params=None):
    subject = subject_for(op, implementation, params or {}, torch.device("cpu"), seed)
    findings = Examination(subject, probes).findings()
    return worst(Status.OK, *(finding.status for finding in findings)), findings
