"""Autograd Functions that work under every transform, and cost little outside them."""

import functools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch._functorch.utils import unwrap_dead_wrappers


class Function(torch.autograd.Function):
    """Subclasses define `forward`, `setup_context` and `backward`, and are called by `apply`."""

    generate_vmap_rule = True


def is_transformed() -> bool:
    """Whether torch.compile or a torch.func transform is tracing this call."""
    return torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active()


def apply(function: type[Function], *arguments: Any) -> Any:
    """`function.apply`, less the 50 µs that it spends on what only transforms need."""
    if is_transformed():
        return function.apply(*arguments)  # type: ignore[no-untyped-call]
    return _direct(function)(*unwrap_dead_wrappers(arguments))


@functools.cache
def _direct(function: type[Function]) -> Callable[..., Any]:
    """The same Function with no separate `setup_context`, called straight through C++."""

    def forward(ctx: Any, *arguments: Any) -> Any:
        output = function.forward(*arguments)
        function.setup_context(ctx, arguments, output)
        return output

    methods = {"forward": staticmethod(forward), "backward": staticmethod(function.backward)}
    twin = type(function.__name__, (torch.autograd.Function,), methods)
    return super(torch.autograd.Function, twin).apply  # type: ignore[misc, no-any-return]


def leave_absent_gradients(ctx: Any) -> None:
    """Have backward receive None, not a tensor of zeros, for an output that nothing used."""
    if not torch.compiler.is_compiling():
        ctx.set_materialize_grads(False)


def needs_graph() -> bool:
    """Whether this backward will be differentiated. If so it runs as torch ops, not a kernel."""
    return torch.is_grad_enabled()


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.compile`, applied on first use. Inside a transform, that does the tracing."""

    @functools.cache
    def compile_for(signature: object) -> Callable[..., Any]:
        # torch.compile keeps 8 variants per code object. Each signature gets a copy of its own.
        copy = types.FunctionType(function.__code__.replace(), function.__globals__)
        return torch.compile(copy, fullgraph=True)

    def call(*arguments: Any) -> Any:
        if is_transformed():
            return function(*arguments)
        return compile_for(tuple(map(_signature, arguments)))(*arguments)

    return call


def _signature(argument: Any) -> object:
    if not isinstance(argument, torch.Tensor):
        return type(argument) if isinstance(argument, float) else argument
    sizes = tuple(min(size, 2) for size in argument.shape)
    return argument.dtype, argument.requires_grad, argument.is_contiguous(), sizes
