"""The interface of a probe: a function from a `Subject` to the `Trial`s to run on it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from gradmark.correctness.oracle import Mismatch
from gradmark.model.declarations import DeclarationError
from gradmark.model.errors import describe_exception
from gradmark.model.findings import Severity
from gradmark.model.shapes import Shape
from gradmark.tensors.cotangents import Cotangents
from gradmark.tensors.inputs import Inputs


@dataclass(frozen=True)
class Fault:
    what: str | Mismatch
    inputs: Inputs
    cotangents: Cotangents = ()
    severity: Severity | None = None  # where it differs from the trial's
    cause: str | None = None


@dataclass(frozen=True)
class Trial:
    """One test. `run` may be called again with smaller inputs, to shrink a failure."""

    label: str  # completes "with ...", or is empty for the op's own inputs
    run: Callable[[Inputs], Fault | None]
    severity: Severity = "error"
    cause: str | None = None  # the likely one, if it fails. None leaves it to be diagnosed
    shape: Shape | None = None  # default: the subject's
    dtype: torch.dtype | None = None
    may_refuse: bool = False  # any exception is a clean refusal
    shrinks: bool = True
    seed_offset: int = 0  # for other values of the op's own inputs
    is_caveat: bool = False  # its note limits what `ok` means
    is_large: bool = False  # it may take as long as a case does


class NoEvidenceError(Exception):
    """The input is outside the op's domain, or the reference cannot be trusted on it."""


class OtherDrawsError(NoEvidenceError):
    """A random op and its reference draw other numbers, so their results cannot be compared."""


class RaisedError(Exception):
    """The implementation raised. Its exception is the cause of this one."""

    def __init__(self, phase: str, error: Exception) -> None:
        super().__init__(phase)
        self.phase = phase
        self.error = error


@contextmanager
def in_implementation(phase: str) -> Iterator[None]:
    try:
        yield
    except (NoEvidenceError, RaisedError):
        raise
    except Exception as error:
        raise RaisedError(phase, error) from error


@contextmanager
def in_definition(culprit: str) -> Iterator[None]:
    """Around the op's `inputs` and `reference`."""
    try:
        yield
    except (NoEvidenceError, DeclarationError):
        raise
    except Exception as error:
        raise NoEvidenceError(f"{culprit} raised {describe_exception(error)}") from error
