"""The places in torch through which hand-written functions and backward passes go."""

import functools
import os
from collections.abc import Callable
from typing import Any

import torch
from torch._library import autograd as library_autograd

from gradmark.audit.child.recorder import Recorder
from gradmark.audit.child.targets import FunctionTarget, LibraryTarget, is_torchs_own


def install(recorder: Recorder) -> None:
    _watch_functions(recorder)
    _watch_library_ops(recorder)
    _watch_backward_passes(recorder)
    _keep_compiled_code_eager(recorder)


def _watch_functions(recorder: Recorder) -> None:
    apply = vars(torch.autograd.Function)["apply"].__func__

    @functools.wraps(apply)
    def watched(cls: type[torch.autograd.Function], *args: Any, **kwargs: Any) -> Any:
        call = functools.partial(apply, cls, *args, **kwargs)
        if not recorder.is_on or is_torchs_own(cls.forward):
            return call()
        return recorder.record(FunctionTarget(cls), call, args, kwargs)

    def restore() -> None:
        torch.autograd.Function.apply = classmethod(apply)  # type: ignore[assignment]

    torch.autograd.Function.apply = classmethod(watched)  # type: ignore[assignment]
    recorder.when_off.append(restore)


def _watch_library_ops(recorder: Recorder) -> None:
    make_kernel = library_autograd.make_autograd_impl

    def make_watched_kernel(op: Any, info: Any) -> Callable[..., Any]:
        kernel = make_kernel(op, info)

        def watched(keyset: Any, *args: Any, **kwargs: Any) -> Any:
            # A backward is registered after its op, or never.
            if not recorder.is_on or not info._backward_fn or is_torchs_own(info._backward_fn):
                return kernel(keyset, *args, **kwargs)
            call = functools.partial(kernel, keyset, *args, **kwargs)
            return recorder.record(LibraryTarget(op, info), call, args, kwargs)

        return watched

    library_autograd.make_autograd_impl = make_watched_kernel


def _watch_backward_passes(recorder: Recorder) -> None:
    run = torch.autograd._engine_run_backward  # type: ignore[attr-defined]

    def watched(outputs: Any, seeds: Any, keeps: bool, creates: bool, *args: Any, **kw: Any) -> Any:
        call = functools.partial(run, outputs, seeds, keeps, creates, *args, **kw)
        return recorder.backward_pass(call, outputs, creates) if recorder.is_on else call()

    torch.autograd._engine_run_backward = watched  # type: ignore[attr-defined, assignment]


def _keep_compiled_code_eager(recorder: Recorder) -> None:
    """In a compiled graph a function's calls are inlined, and no call is left to record."""
    compile_function, own_pid = torch.compile, os.getpid()

    def restore() -> None:
        if os.getpid() == own_pid:
            torch.compiler.set_stance("default")

    @functools.wraps(compile_function)
    def watched(*args: Any, **kwargs: Any) -> Any:
        if recorder.is_on and not recorder.uses_compile:
            recorder.uses_compile = True
            torch.compiler.set_stance("force_eager")
            recorder.when_off.append(restore)
        return compile_function(*args, **kwargs)

    torch.compile = watched
