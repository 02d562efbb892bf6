"""A module as a plain function: its parameters and buffers become further arguments."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.func import functional_call

from gradmark.model.op import Function


@dataclass(frozen=True)
class Flat:
    function: Function
    reference: Function | None
    arguments: tuple[Any, ...]
    trained: tuple[int, ...]  # the positions of the parameters that require a gradient
    name_of: Callable[[int], str]


class _Within(nn.Module):
    """Calls any function while the module holds other tensors, so that closures see them too."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, function: Function, *inputs: Any) -> Any:
        return function(*inputs)


def flatten_modules(fn: Function, reference: Function | None, inputs: tuple[Any, ...]) -> Flat:
    owner = getattr(fn, "__self__", fn)
    if not isinstance(owner, nn.Module):
        return Flat(fn, reference, inputs, (), "input {}".format)
    state, count = _state(owner), len(inputs)

    def stateless(function: Function, module: nn.Module) -> Function:
        within, names = _Within(module), _matching_names(state, _state(module))

        def call(*arguments: Any) -> Any:
            # Buffers are copied, because a module in training may update them.
            tensors = {
                f"module.{name}": value if isinstance(own, nn.Parameter) else value.clone()
                for name, value, own in zip(names, arguments[count:], state.values(), strict=True)
            }
            return functional_call(within, tensors, (function, *arguments[:count]))

        return call

    def name_of(position: int) -> str:
        return f"input {position}" if position < count else repr([*state][position - count])

    holder = reference if isinstance(reference, nn.Module) else owner
    return Flat(
        stateless(fn, owner),
        None if reference is None else stateless(reference, holder),
        (*inputs, *state.values()),
        tuple(index for index, each in enumerate(state.values(), count) if each.requires_grad),
        name_of,
    )


def _state(module: nn.Module) -> dict[str, Tensor]:
    return {**dict(module.named_parameters()), **dict(module.named_buffers())}


def _matching_names(ours: dict[str, Tensor], theirs: dict[str, Tensor]) -> list[str]:
    if ours.keys() == theirs.keys():
        return list(ours)
    if [each.shape for each in ours.values()] == [each.shape for each in theirs.values()]:
        return list(theirs)
    raise ValueError(f"the reference holds {list(theirs)}, which do not match {list(ours)}")
