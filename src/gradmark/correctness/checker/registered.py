"""Makes a `Subject` of a registered op: finds a shape and the dtypes that everyone accepts."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from gradmark.correctness.checker.refusals import is_deliberate
from gradmark.correctness.checker.subject import Subject
from gradmark.correctness.checker.trial import NoEvidenceError, RaisedError
from gradmark.model.op import Op
from gradmark.model.shapes import Shape
from gradmark.tensors.inputs import Inputs, bind_params, make_inputs

# The first is not square, fills no vector or block, and has values enough to reach each branch.
_SHAPES = (
    (37, 23),
    (24, 40),
    (23, 23),
    (32, 64),
    (32, 32),
    (5, 7),
    (4, 4),
    (5, 3),
    (5, 2),
    (37, 1),
)
_DTYPES = ("float64", "float32", "float16", "bfloat16")


def subject_for(
    op: Op,
    implementation: str,
    params: Mapping[str, Any],
    device: torch.device,
    seed: int,
    swept: Shape = (),
) -> Subject:
    """Raises `NoEvidenceError` if the op's definition fails, or `RaisedError` if the function."""

    def draw(shape: Shape | None, dtype: torch.dtype, seed: int) -> Inputs:
        return make_inputs(op, shape or (), params, dtype, device, seed)

    chosen = op.implementations[implementation]
    function = bind_params(chosen.resolve(), op, params)
    dtypes = [getattr(torch, name) for name in _DTYPES if name in (chosen.dtypes or _DTYPES)]
    reference = bind_params(op.reference, op, params)
    subject = Subject(function, reference, True, op.gradient, draw, op.shapes, dtypes, seed)
    failures: list[NoEvidenceError | RaisedError] = []
    last_resorts = [tuple(min(size, 8) for size in swept), swept] if swept else []
    for shape in op.shapes or (*_SHAPES, *last_resorts):
        for skipped in range(min(len(dtypes), 2)):
            shapes = list(dict.fromkeys([shape, *op.shapes]))
            candidate = replace(subject, shapes=shapes, dtypes=dtypes[skipped:])
            try:
                inputs = candidate.inputs()
                candidate.evaluate(inputs, candidate.cotangents(inputs))
            except NoEvidenceError as error:
                failures.append(error)
            except RaisedError as error:
                failures.append(error)
                if error.phase == "backward" and not _is_about_dtype(error.error):
                    return candidate  # the agreement probe reports it
            else:
                return candidate
    raise next((each for each in failures if isinstance(each, RaisedError)), failures[0])


def _is_about_dtype(error: Exception) -> bool:
    words = ("double", "float64", "dtype")
    return is_deliberate(error) or any(word in str(error).casefold() for word in words)
