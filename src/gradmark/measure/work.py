"""The least that a case must move and compute, for its roofline."""

import math
from collections.abc import Callable, Iterable
from numbers import Real

import torch
from torch import Tensor

from gradmark.model.case import Case
from gradmark.model.declarations import DeclarationError
from gradmark.model.dtypes import dtype_name
from gradmark.model.errors import describe_exception
from gradmark.model.op import Function, Op, keyword_names
from gradmark.model.roofline import Work
from gradmark.tensors.calls import Evaluation
from gradmark.tensors.inputs import Inputs


def work_of(
    op: Op, case: Case, inputs: Inputs, results: Evaluation, counted: Callable[[], int | None]
) -> Work:
    """What an op declares is for forward plus backward, unless its function takes `mode`."""
    flops = _declared("flops", op.flops, case)
    traffic = _declared("bytes", op.bytes, case)
    if traffic is None:
        traffic = _bytes_of(inputs.leaves) + _bytes_of(results.outputs)
        if not inputs.is_inference:
            cotangents = (x for x in results.outputs if x.is_floating_point())
            traffic += _bytes_of(cotangents) + _bytes_of(inputs.variables)
    flops = counted() if flops is None else flops
    return Work(traffic, flops or None, dtype_name(inputs.coarsest_dtype))


def _bytes_of(values: Iterable[object]) -> int:
    """A broadcast tensor is as large as its memory."""
    return sum(
        x.itemsize * math.prod(size for size, step in zip(x.shape, x.stride(), strict=True) if step)
        for x in values
        if isinstance(x, Tensor)
    )


def _declared(name: str, function: Function | None, case: Case) -> int | None:
    named, takes_any = keyword_names(function) if function else (frozenset(), False)
    if function is None or (case.is_inference and "mode" not in named):
        return None
    keywords = {
        key: value for key, value in case.params.values.items() if takes_any or key in named
    }
    facts = {"dtype": getattr(torch, case.dtype), "mode": case.mode}
    try:
        amount = function(
            case.shape, **{key: facts[key] for key in facts.keys() & named} | keywords
        )
    except Exception as error:
        raise DeclarationError(f"{name}= raised {describe_exception(error)}") from None
    if not isinstance(amount, Real) or not 0 <= float(amount) < 2**63:
        raise DeclarationError(f"{name}= must return a number that is not negative, not {amount!r}")
    return round(float(amount))
