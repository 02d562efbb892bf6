"""Finds what a call overwrites without saying so."""

from collections.abc import Iterable

from torch import Tensor

from gradmark.tensors.calls import Call, Cotangents, Evaluation, fresh_cotangents
from gradmark.tensors.leaves import have_equal_values


def finish_watched(call: Call, cotangents: Cotangents) -> tuple[Evaluation, str | None]:
    """Runs backward, and also returns what either pass overwrote and may not."""
    inputs = call.inputs
    # A module's buffers are there to be updated.
    allowed = inputs.writable.union(inputs.positions_of("buffer"))
    by_forward = call.overwritten() - allowed
    seeds = fresh_cotangents(cotangents, call.outputs)
    evaluation = call.finish_with(seeds)
    for phase, positions in (("forward", by_forward), ("backward", call.overwritten() - allowed)):
        if positions:
            place = inputs.structure.leaves[min(positions)].places[0]
            address = place.position if place.label.startswith("input ") else str(place)
            return evaluation, f"{phase} overwrites {place}; {_remedy(address)}"
    if not inputs.may_overwrite_cotangents and any(_changed(cotangents, seeds)):
        text = "backward overwrites grad_output, which other nodes may share"
        return evaluation, f"{text}; {_remedy('grad_output')}"
    writable = {_address(call.leaves[i]) for i in allowed if isinstance(call.leaves[i], Tensor)}
    for index, has_changed in enumerate(_changed(evaluation.outputs, call.outputs)):
        if has_changed and _address(call.outputs[index]) not in writable:
            return evaluation, f"backward overwrites {call.results.names[index]}"
    return evaluation, None


def _remedy(address: int | str) -> str:
    quoted = f'"{address}"' if isinstance(address, str) else address
    return f"if that is on purpose, say so with mutates=[{quoted}]"


def _changed(before: Iterable[Tensor | None], after: Iterable[Tensor | None]) -> list[bool]:
    return [
        old is not None and new is not None and not have_equal_values(old.to(new.dtype), new)
        for old, new in zip(before, after, strict=True)
    ]


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
