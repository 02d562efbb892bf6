"""Puts an audit together, with what a reader should know of how the script ran."""

from collections.abc import Mapping, Sequence

from gradmark.audit.parent.auditor import is_named
from gradmark.audit.protocol import Launch, Recording
from gradmark.model.audits import Audit, AuditedFunction
from gradmark.model.errors import GradmarkError

_NOT_COMPILED = (
    "torch.compile was off while the script ran, since a compiled graph hides its calls; "
    "the shares are those of an eager step"
)


def outcome_of(
    launch: Launch,
    recording: Recording,
    rows: Sequence[AuditedFunction],
    surrogates: Mapping[str, str],
) -> Audit:
    script, failure = launch.script, recording.failure
    is_missing = "No module named" in (failure or "") and (failure or "").endswith(
        (f"named {script}", f"named '{script.partition('.')[0]}')", "directly executed")
    )
    if launch.is_module and is_missing:
        raise GradmarkError(f"there is no module {script} that can be run")
    notices = [_NOT_COMPILED] if recording.uses_compile else []
    if not recording.steps and not failure:
        notices.append(
            f"{script} ended without a backward pass. If it trains in processes that it starts, "
            "audit the script that they run"
        )
    elif not rows and not failure:
        notices.append(f"{script} uses no hand-written backward, so there is nothing to check")
    notices += [
        f"the setting surrogates names {key!r}, which the script did not call"
        for key in surrogates
        if rows and not any(is_named(each.name, key) for each in rows)
    ]
    return Audit(
        script,
        tuple(sorted(rows, key=lambda each: each.rank)),
        recording.steps,
        recording.step_s,
        tuple(notices),
        failure and f"{script} {failure}",
    )
