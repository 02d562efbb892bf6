"""Tells a failure that was accepted from another one, and from a worse one."""

import math
import re
from collections.abc import Iterable

from gradmark.model.alerts import Acceptance, Alert, Symptoms
from gradmark.model.findings import Finding
from gradmark.model.records import Status

WORSE = 1.5  # times the size that was accepted
_UNBOUNDED = 1e300  # JSON has no infinity
_NUMBER = r"[-+]?\d[\d,]*\.?\d*(?:e[-+]?\d+)?"
_TENSOR = re.compile(
    r"((?:the gradient of .+?|output \S+?)(?: \(as real .*?\))?) (?:is|has|gives|differs) "
)


def symptoms_of(status: Status, reason: str, findings: Iterable[Finding] = ()) -> Symptoms:
    """A case's reason holds the first of the probes' errors, and these hold the others."""
    symptoms = _read(status, reason)
    for each in findings:
        if each.severity == "error":
            found = _read(each.status, each.message)
            symptoms |= {f"[{each.probe}] {name}": size for name, size in found.items()}
    return symptoms


def symptoms_accepted(acceptance: Acceptance) -> Symptoms:
    if acceptance.symptoms or not acceptance.reason:
        return acceptance.symptoms
    return _read(acceptance.status, acceptance.reason)


def is_covered(alert: Alert, acceptance: Acceptance | None) -> bool:
    if acceptance is None or acceptance.status is not alert.status:
        return False
    known, found = symptoms_accepted(acceptance), alert.symptoms
    if not known:
        return True  # a merged store may not hold the alert that was accepted
    if not any(name.startswith("[") for name in known):  # format 1 kept the reason alone
        found = {name: size for name, size in found.items() if not name.startswith("[")}
    return all(name in known and size <= WORSE * known[name] for name, size in found.items())


def _read(status: Status, reason: str) -> dict[str, float]:
    line = reason.partition("\n")[0]
    if status in (Status.SKIPPED, Status.TIMEOUT):  # where a timeout strikes is chance
        return {status.value: 0}
    if status is not Status.WRONG:
        return {_without_details(line): 0}
    symptoms = {}
    for clause in line.split("; "):
        if tensor := _TENSOR.search(clause):
            share = re.search(rf"elements \(({_NUMBER})%\)", clause)
            symptoms[tensor[1]] = _size(clause)
            symptoms[f"{tensor[1]}, its share of wrong elements"] = (
                float(share[1]) / 100 if share else 1
            )
        else:
            symptoms[_without_details(clause)] = 0
    return symptoms


def _size(clause: str) -> float:
    """As a share of the true size."""
    if found := re.search(rf"off by ({_NUMBER})", clause):
        return min(float(found[1]), _UNBOUNDED)
    if found := re.search(rf"is ({_NUMBER}) times", clause):
        return math.fabs(float(found[1]) - 1)
    if found := re.search(rf"typical error of ({_NUMBER})%", clause):
        return float(found[1]) / 100
    if "in most elements of" in clause:
        return 0.03  # or the largest error would have shown it
    return _UNBOUNDED if "not finite" in clause else 1


def _without_details(text: str) -> str:
    """Less what changes with an edit elsewhere, or from one process to the next."""
    return re.sub(rf" \([^()]*, line \d+\)|0x[0-9a-f]+|{_NUMBER}", "", text)[:200]
