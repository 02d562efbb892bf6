"""The text of a finding: the fault, its likely cause, and the smallest failing input."""

from torch import Tensor

from gradmark.correctness.checker.trial import Fault, Trial
from gradmark.correctness.oracle import Mismatch
from gradmark.model.dtypes import dtype_name
from gradmark.model.shapes import shape_text
from gradmark.tensors.inputs import Inputs

MAX_SHOWN = 12  # elements of one tensor


def write_up(trial: Trial, fault: Fault, smallest: Fault, cause: str | None) -> str:
    lines = [f"{setting(trial, fault.inputs)}, {fault.what}."]
    if cause:
        lines.append(f"Likely cause: {cause}.")
    if trial.shrinks:
        again = "" if smallest is fault else f", where {smallest.what}"
        lines.append(f"Smallest failing input found: {_size(smallest.inputs)}{again}")
        lines += [f"  {name} = {text}" for name, text in _values(smallest).items() if text]
    return "\n".join(lines)


def setting(trial: Trial, inputs: Inputs) -> str:
    return f"On {_size(inputs)}{f' with {trial.label}' if trial.label else ''}"


def _size(inputs: Inputs) -> str:
    shape = inputs.shape
    if shape is None:
        shape = next(
            (tuple(x.shape) for x in (*inputs.variables, *inputs.leaves) if isinstance(x, Tensor)),
            (),
        )
    return f"{shape_text(shape)} {dtype_name(inputs.dtype)}"


def _values(fault: Fault) -> dict[str, str | None]:
    values = {fault.inputs.name_of(index): value for index, value in enumerate(fault.inputs.leaves)}
    for index, cotangent in enumerate(fault.cotangents):
        values[f"grad_output {index}" if len(fault.cotangents) > 1 else "grad_output"] = cotangent
    if isinstance(fault.what, Mismatch):
        values |= {"expected": fault.what.expected, "actual": fault.what.actual}
    return {
        name: _numbers(value.tolist())
        for name, value in values.items()
        if isinstance(value, Tensor) and value.numel() <= MAX_SHOWN
    }


def _numbers(values: object) -> str:
    if isinstance(values, list):
        return f"[{', '.join(map(_numbers, values))}]"
    return f"{values:.6g}" if isinstance(values, float) else str(values)
