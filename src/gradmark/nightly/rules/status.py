"""A case that is wrong, fails, or is no longer measured."""

from dataclasses import replace

from gradmark.model.alerts import Alert
from gradmark.model.comparisons import STATUS, Comparison, Verdict
from gradmark.model.records import Status
from gradmark.nightly.evidence import Evidence
from gradmark.nightly.rules.context import RuleContext


def status_alert(known: Evidence, context: RuleContext) -> Alert | None:
    measurement = known.measurement
    status, reason, metrics = measurement.status, measurement.reason, (STATUS,)
    if status.is_correct and known.failed_check:
        status, reason, metrics = (
            known.failed_check.status,
            known.failed_check.summary,
            ("check",),
        )
    elif status.is_correct and known.failure_while_paired:
        status, reason = known.failure_while_paired.status, known.failure_while_paired.reason
    was_measured = known.could_run or (known.series.values["total_s"] > 0).any()
    if status.is_correct or (status is Status.SKIPPED and not was_measured):
        return None
    row = Comparison(measurement.case, STATUS, Verdict.REGRESSED, reason=reason)
    alert = context.alert([row], known, known.last_good.commit if known.last_good else None)
    return replace(alert, status=status, metrics=metrics)
