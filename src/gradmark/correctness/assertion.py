"""`assert_gradients`: the checker for one function, in the caller's own process."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, get_args

import torch
from torch import Tensor

from gradmark.correctness.checker.modules import flatten_modules
from gradmark.correctness.checker.precision import single_precision_part
from gradmark.correctness.checker.probe_runner import ProbeRunner
from gradmark.correctness.checker.subject import Subject
from gradmark.correctness.checker.trial import NoEvidenceError, RaisedError
from gradmark.correctness.probes import DEFAULT
from gradmark.correctness.reference import Reference
from gradmark.model.errors import unknown
from gradmark.model.op import Contract, Function
from gradmark.model.shapes import Shape
from gradmark.tensors.inputs import (
    CPU,
    Inputs,
    as_outputs,
    call_forward,
    copy_with_layout,
    is_floating,
    make_cotangents,
    random_state_kept,
)


def assert_gradients(
    fn: Function,
    inputs: Tensor | Sequence[Any],
    reference: Function | None = None,
    *,
    gradient: Contract = "exact",
    strict: bool = False,
    seed: int = 0,
) -> None:
    """Probe `fn` on copies of `inputs`, and raise `AssertionError` if a gradient is wrong.

    Args:
        fn: Returns a tensor or a tuple of them. A module's parameters are checked too.
        inputs: The positional arguments. If any requires a gradient, the others are constants;
            otherwise every floating tensor is differentiated.
        reference: The oracle, run in float64 on the CPU. Without one, finite differences are.
        gradient: The contract, as for `Op`. A "surrogate" needs a reference.
        strict: Raise on warnings too. By default they go to `warnings.warn`.
        seed: For the cotangents and the derived inputs.
    """
    __tracebackhide__ = True
    if gradient not in get_args(Contract):
        raise ValueError(unknown("gradient contract", str(gradient), get_args(Contract)))
    if gradient == "surrogate" and reference is None:
        raise ValueError("a surrogate gradient is defined by its reference; pass one")
    arguments = tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,)
    with random_state_kept(), torch.enable_grad():
        subject = subject_of_function(fn, arguments, reference, gradient, seed)
        findings = ProbeRunner(subject, DEFAULT).findings()
    failing = ("error", "warning") if strict else ("error",)
    for finding in findings:
        if finding.severity == "warning" and not strict:
            warnings.warn(f"[{finding.probe}] {finding.message}", stacklevel=2)
    if texts := [f"[{each.probe}] {each.message}" for each in findings if each.severity in failing]:
        raise AssertionError("\n\n".join(texts))


def subject_of_function(
    fn: Function,
    arguments: tuple[Any, ...],
    reference: Function | None,
    contract: Contract,
    seed: int,
) -> Subject:
    floating = [position for position, value in enumerate(arguments) if is_floating(value)]
    marked = [position for position in floating if arguments[position].requires_grad]
    flat = flatten_modules(fn, reference, arguments)
    differentiated = (*(marked or floating), *flat.trained)
    if not differentiated:
        raise ValueError("there is no floating tensor to differentiate among the inputs")
    first: Tensor = flat.arguments[differentiated[0]]
    copies = (copy_with_layout(x, CPU) if isinstance(x, Tensor) else x for x in flat.arguments)
    given = Inputs(tuple(copies), differentiated, first.dtype, first.device, seed=seed)

    def draw(shape: Shape | None, dtype: torch.dtype, drawn: int) -> Inputs:
        if shape is not None:
            raise NoEvidenceError("the inputs have their own shapes")
        inputs = replace(given, dtype=dtype, seed=drawn)
        if dtype != given.dtype:
            inputs = inputs.map_floating(lambda values: copy_with_layout(values, CPU, dtype))
        if (drawn - seed) % 2:  # other values, which keep signs, symmetry and definiteness
            return inputs.map_variables(lambda values: 0.75 * values.flip([*range(values.ndim)]))
        return inputs

    as_outputs(call_forward(flat.function, given).outputs)  # its own error is the clearest
    dtypes = [given.dtype]
    if given.dtype != torch.float64 and _works_in_float64(
        flat.function, draw(None, torch.float64, seed)
    ):
        dtypes.insert(0, torch.float64)
    oracle = flat.reference or _as_its_own_reference(flat.function, dtypes[0], given)
    subject = Subject(
        flat.function, oracle, reference is not None, contract, draw, (), dtypes, seed, flat.name_of
    )
    try:
        subject.oracle(subject.inputs())
    except (NoEvidenceError, RaisedError) as error:
        if reference is None:
            raise AssertionError(str(error).replace("the reference", "fn")) from error
        raise ValueError(f"nothing can be checked: {error}") from error
    return subject


def _works_in_float64(function: Function, inputs: Inputs) -> bool:
    """A function for float32 may refuse float64, or drop to float32 inside, and be right."""
    try:
        call = call_forward(function, inputs)
        call.finish(make_cotangents(call.outputs, inputs.dtype, inputs.seed))
        wide = Reference(_as_its_own_reference(function, inputs.dtype, inputs), inputs, inputs.seed)
    except Exception:
        return False
    keeps_dtype = all(each.dtype == torch.float64 for each in call.outputs if is_floating(each))
    return keeps_dtype and single_precision_part(wide) is None


def _as_its_own_reference(function: Function, dtype: torch.dtype, given: Inputs) -> Function:
    """Takes and returns tensors on the CPU, in whichever dtype it is given."""

    def moved(value: Any, device: torch.device, dtype: torch.dtype) -> Any:
        if not isinstance(value, Tensor):
            return value
        return value.to(device, dtype if value.is_floating_point() else None)

    def call(*arguments: Any) -> tuple[Tensor, ...]:
        asked = arguments[given.differentiated[0]].dtype
        outputs = as_outputs(function(*(moved(each, given.device, dtype) for each in arguments)))
        return tuple(moved(output, CPU, asked) for output in outputs)

    return call
