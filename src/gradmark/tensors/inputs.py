"""An op's arguments, and running a function on fresh copies of them."""

import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeGuard

import numpy as np
import torch
from torch import Tensor

from gradmark.model.op import Function, Op, keyword_names
from gradmark.model.shapes import Shape

# One for each output; None for an output that is not floating.
Cotangents = tuple[Tensor | None, ...]
CPU = torch.device("cpu")


def is_floating(value: object) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and value.is_floating_point()


@dataclass(frozen=True)
class Inputs:
    """An op's arguments. Functions only get copies, so none can change them for the next."""

    arguments: tuple[Any, ...]
    differentiated: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device = CPU
    shape: Shape | None = None  # what `inputs` was asked for
    seed: int = 0

    @property
    def variables(self) -> list[Tensor]:
        return [self.arguments[position] for position in self.differentiated]

    def fresh(self) -> list[Any]:
        """Copies in the same layouts, on the device, ready to be differentiated."""
        return [
            copy_with_layout(value, self.device).requires_grad_(position in self.differentiated)
            if isinstance(value, Tensor)
            else value
            for position, value in enumerate(self.arguments)
        ]

    def map_floating(self, change: Callable[[Tensor], Tensor]) -> "Inputs":
        changed = (change(value) if is_floating(value) else value for value in self.arguments)
        return replace(self, arguments=tuple(changed))

    def map_variables(self, change: Callable[[Tensor], Tensor]) -> "Inputs":
        return self.with_variables(map(change, self.variables))

    def with_argument(self, position: int, value: Tensor) -> "Inputs":
        arguments = (*self.arguments[:position], value, *self.arguments[position + 1 :])
        return replace(self, arguments=arguments)

    def with_variables(self, variables: Iterable[Tensor]) -> "Inputs":
        new = dict(zip(self.differentiated, variables, strict=True))
        arguments = (new.get(position, value) for position, value in enumerate(self.arguments))
        return replace(self, arguments=tuple(arguments))

    def for_reference(self, dtype: torch.dtype = torch.float64) -> "Inputs":
        """The same values, contiguous and on the CPU."""
        cast = self.map_floating(lambda value: value.to(dtype).contiguous())
        return replace(cast, dtype=dtype, device=CPU)


@dataclass(frozen=True)
class Evaluation:
    outputs: tuple[Tensor, ...]
    gradients: tuple[Tensor | None, ...]  # one for each differentiated argument


def make_inputs(
    op: Op,
    shape: Shape,
    params: Mapping[str, Any],
    dtype: torch.dtype,
    device: torch.device = CPU,
    seed: int = 0,
) -> Inputs:
    named, takes_any = keyword_names(op.inputs)
    keywords = {name: value for name, value in params.items() if takes_any or name in named}
    made = _draw(partial(op.inputs, shape, **keywords), dtype, seed)
    arguments = (made,) if isinstance(made, Tensor) else made
    if not isinstance(arguments, tuple | list):
        raise TypeError(f"inputs must return a tuple of arguments, not {type(made).__name__}")
    for position, value in enumerate(arguments):
        if isinstance(value, tuple | list) and any(map(is_floating, value)):
            raise TypeError(f"input {position} holds tensors; pass each as an argument of its own")
    differentiated = tuple(
        position
        for position, value in enumerate(arguments)
        if is_floating(value) and position not in op.constant
    )
    if not differentiated:
        raise TypeError("inputs returned no floating tensor to differentiate")
    inputs = Inputs(tuple(arguments), differentiated, dtype, device, shape, seed)
    return inputs.map_floating(lambda value: copy_with_layout(value, CPU, dtype))


def bind_params(function: Function, op: Op, params: Mapping[str, Any]) -> Function:
    """Pass the params as keywords. One that `inputs` names is optional for everyone else."""
    named, takes_any = keyword_names(function)
    optional = frozenset() if takes_any else keyword_names(op.inputs)[0] - named
    keywords = {name: value for name, value in params.items() if name not in optional}
    return partial(function, **keywords) if keywords else function


def copy_with_layout(
    tensor: Tensor, device: torch.device, dtype: torch.dtype | None = None
) -> Tensor:
    """A copy with the same strides, gaps and repeats included, which `clone` would lose."""
    tensor = tensor.detach()
    if tensor.numel() == 0 or (tensor.is_contiguous() and tensor.storage_offset() == 0):
        return tensor.to(device, dtype, copy=True)
    whole = tensor.as_strided(
        (tensor.untyped_storage().nbytes() // tensor.element_size(),), (1,), 0
    )
    copy = whole.to(device, dtype, copy=True)
    return copy.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).detach()


def seed_everything(seed: int) -> None:
    # Not torch.manual_seed alone: it formats a stack trace for each absent accelerator.
    seeder = (
        torch.manual_seed if torch.cuda.is_initialized() else torch.default_generator.manual_seed
    )
    seeder(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)


@contextmanager
def random_state_kept() -> Iterator[None]:
    states = random.getstate(), np.random.get_state()
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    with torch.random.fork_rng(devices):
        try:
            yield
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])


def make_cotangents(outputs: Sequence[Tensor], dtype: torch.dtype, seed: int) -> Cotangents:
    """Signed, non-uniform, away from 0, and exact in `dtype`."""
    generator = torch.Generator().manual_seed(seed + 1)

    def draw(output: Tensor) -> Tensor:
        uniform = torch.rand(output.numel(), generator=generator, dtype=torch.float64) * 2 - 1
        # Even a scalar must show a backward that ignores the cotangent's sign or size.
        uniform[:1] = -0.6 - 0.4 * uniform[:1].abs()
        uniform[1:2] = uniform[1:2].abs()
        values = 1.75 * uniform + torch.copysign(torch.tensor(0.25), uniform)
        return values.to(dtype).reshape(output.shape)

    return tuple(draw(output) if output.is_floating_point() else None for output in outputs)


def as_outputs(returned: object) -> tuple[Tensor, ...]:
    outputs = tuple(returned) if isinstance(returned, tuple | list) else (returned,)
    if not outputs or not all(isinstance(output, Tensor) for output in outputs):
        kinds = ", ".join(type(output).__name__ for output in outputs) or "nothing"
        raise TypeError(f"an op must return a tensor or a tuple of tensors, not {kinds}")
    return outputs


def pull_back(
    outputs: Sequence[Tensor], variables: Sequence[Tensor], cotangents: Cotangents, **options: bool
) -> tuple[Tensor | None, ...]:
    """The gradients, with None where the outputs do not depend on a variable."""
    pairs = [
        (output, cotangent)
        for output, cotangent in zip(outputs, cotangents, strict=True)
        if cotangent is not None and output.requires_grad
    ]
    if not pairs:
        return (None,) * len(variables)
    ends, seeds = zip(*pairs, strict=True)
    return torch.autograd.grad(ends, variables, seeds, allow_unused=True, **options)


def fresh_cotangents(cotangents: Cotangents, outputs: Sequence[Tensor]) -> Cotangents:
    return tuple(
        None if cotangent is None else copy_with_layout(cotangent, output.device, output.dtype)
        for cotangent, output in zip(cotangents, outputs, strict=True)
    )


@dataclass(frozen=True)
class Call:
    """A forward that has run on its own copy of the inputs, and can be pulled back."""

    arguments: list[Any]
    variables: list[Tensor]
    outputs: tuple[Tensor, ...]

    def finish(self, cotangents: Cotangents, **options: bool) -> Evaluation:
        values = tuple(output.detach().clone() for output in self.outputs)
        seeds = fresh_cotangents(cotangents, self.outputs)
        return Evaluation(values, pull_back(self.outputs, self.variables, seeds, **options))


def call_forward(function: Function, inputs: Inputs) -> Call:
    arguments = inputs.fresh()
    seed_everything(inputs.seed + 2)  # a random op draws the same numbers as its reference
    with torch.enable_grad():
        outputs = as_outputs(function(*arguments))
    return Call(arguments, [arguments[position] for position in inputs.differentiated], outputs)


def _draw(make: Callable[[], object], dtype: torch.dtype, seed: int) -> object:
    """Call `inputs`; for a float64 case, so that its values use all 53 bits where it allows."""
    default = torch.get_default_dtype()
    if dtype is torch.float64:
        torch.set_default_dtype(dtype)
        try:
            seed_everything(seed)
            return make()
        except RuntimeError:  # it mixes in float32 tensors of its own
            pass
        finally:
            torch.set_default_dtype(default)
    seed_everything(seed)
    return make()
