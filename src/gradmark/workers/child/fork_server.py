"""A fresh interpreter that has imported torch, and forks workers on request.

It never imports a user's code, enters an OpenMP region or calls CUDA, so forking stays safe.
"""

import gc
import importlib
import os
import signal
import sys
import warnings
from collections.abc import Iterable
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from typing import NoReturn, assert_never

import torch

from gradmark.system.hardware import preloaded_allocator
from gradmark.system.processes import die_with_parent, signal_group
from gradmark.workers.child import worker
from gradmark.workers.fork_requests import (
    Forget,
    Fork,
    Forked,
    ForkReply,
    ForkRequest,
    Preload,
    Ready,
    Reap,
    Reaped,
)


def serve(descriptor: int) -> None:
    connection = Connection(descriptor)
    _warm_up()
    with suppress(OSError):
        connection.send(Ready())
    serve_forks(connection)


def serve_forks(connection: Connection) -> NoReturn:
    workers: set[int] = set()
    dying: set[int] = set()
    try:
        while True:
            if reply := _handle(connection.recv(), connection, workers, dying):
                connection.send(reply)
            dying -= {pid for pid in dying if os.waitpid(pid, os.WNOHANG)[0]}
    except (EOFError, OSError):  # the main process has finished, or was killed
        for pid in workers:
            signal_group(pid, signal.SIGKILL)
        for pid in dying:
            os.waitpid(pid, 0)
        os._exit(0)


def _handle(
    request: ForkRequest, connection: Connection, workers: set[int], dying: set[int]
) -> ForkReply | None:
    match request:
        case Fork():
            workers.add(pid := _fork(connection))
            return Forked(pid)
        case Reap(pid):
            workers.discard(pid)
            return Reaped(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        case Forget(pid):
            workers.discard(pid)
            dying.add(pid)
            return None
        case Preload(modules):
            _preload(modules)
            return Ready()
    assert_never(request)


def _warm_up() -> None:
    """Pay once for what every worker would otherwise load in its first call."""
    torch.set_num_threads(1)
    preloaded_allocator()  # its answer is cached
    # The first backward with a cotangent imports sympy. Running one here instead would start
    # the autograd engine's device threads, which do not survive a fork.
    _preload(["torch.fx.experimental.symbolic_shapes", "numpy.random", "gradmark.cpp"])


def _preload(modules: Iterable[str]) -> None:
    # Where NVML cannot count the cards, as under MIG, an import that asks would start the driver.
    is_risky = torch.version.cuda is not None and torch.cuda._device_count_nvml() < 0
    gc.disable()
    for module in modules:
        if is_risky and module.startswith("torch._inductor"):
            continue
        with suppress(Exception):  # a worker that needs it will report why
            imported = importlib.import_module(module)
            if module == "numba.core.registry":
                imported.cpu_target.target_context.refresh()
            if module == "torch._inductor.compile_fx":
                _warm_inductor_up()
    sys.path_importer_cache.clear()  # or each worker would go through it, to invalidate it
    gc.freeze()  # or each worker's collections would copy every page that holds an object
    gc.enable()


def _warm_inductor_up() -> None:
    """Its first compilation spends seconds on what no graph changes."""
    from torch._inductor import codecache, cpu_vec_isa
    from torch._inductor.fx_passes import joint_graph

    codecache.torch_key()
    if torch.version.cuda is None and torch.version.hip is None:  # or this would start the driver
        cpu_vec_isa.valid_vec_isa_list()
        joint_graph.lazy_init(torch.device("cpu"))


def _fork(connection: Connection) -> int:
    channel, errors = recv_handle(connection), recv_handle(connection)
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        pid = os.fork()
    if pid == 0:
        try:
            connection.close()
            os.setpgid(0, 0)
            die_with_parent()
            os.dup2(errors, 2)
            os.close(errors)
            worker.serve(channel)
        finally:
            os._exit(1)
    with suppress(OSError):
        os.setpgid(pid, pid)  # on both sides, so that the group exists whichever runs first
    os.close(channel)
    os.close(errors)
    return pid
