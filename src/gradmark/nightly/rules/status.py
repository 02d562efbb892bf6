"""A case that is wrong, fails, or is no longer measured."""

from dataclasses import replace

from gradmark.model.alerts import Alert
from gradmark.model.comparisons import STATUS, Comparison, Verdict
from gradmark.model.records import Status
from gradmark.nightly.evidence import Evidence
from gradmark.nightly.rules.context import RuleContext
from gradmark.nightly.symptoms import symptoms_of


def status_alert(evidence: Evidence, context: RuleContext) -> Alert | None:
    measurement = evidence.measurement
    status, reason, metrics = measurement.status, measurement.reason, (STATUS,)
    if status.is_correct and evidence.failed_check:
        status, reason, metrics = (
            evidence.failed_check.status,
            evidence.failed_check.summary,
            ("check",),
        )
    elif status.is_correct and evidence.failure_while_paired:
        status, reason = evidence.failure_while_paired.status, evidence.failure_while_paired.reason
    was_measured = evidence.could_run or evidence.was_timed
    if status.is_correct or (status is Status.SKIPPED and not was_measured):
        return None
    row = Comparison(measurement.case, STATUS, Verdict.REGRESSED, reason=reason)
    alert = context.alert(
        [row], evidence, evidence.last_good.commit if evidence.last_good else None
    )
    symptoms = symptoms_of(status, reason or "", evidence.findings)
    return replace(alert, status=status, metrics=metrics, symptoms=symptoms)
