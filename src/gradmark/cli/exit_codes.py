"""What a command's exit code means."""

from collections.abc import Iterable
from enum import IntEnum
from typing import Protocol

from gradmark.model.records import Status


class ExitCode(IntEnum):
    FINE = 0
    REGRESSION = 1
    BAD_INPUT = 2
    WRONG = 3
    FAILED = 4
    NOTHING_MEASURED = 5


class HasStatus(Protocol):
    @property
    def status(self) -> Status: ...
    @property
    def third_party(self) -> bool: ...


def exit_code(
    results: Iterable[HasStatus], strict: bool = False, has_regressed: bool = False
) -> ExitCode:
    results = list(results)
    own = [result.status for result in results if not result.third_party]
    if Status.WRONG in own or (strict and Status.SUSPECT in own):
        return ExitCode.WRONG
    if any(status.is_failure for status in own):
        return ExitCode.FAILED
    if has_regressed:
        return ExitCode.REGRESSION
    if not any(each.status.is_correct or each.status is Status.WRONG for each in results):
        return ExitCode.NOTHING_MEASURED
    return ExitCode.FINE
