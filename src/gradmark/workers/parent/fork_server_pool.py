"""The main process's handle on its fork servers."""

import os
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.reduction import send_handle
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

import threadpoolctl

from gradmark.model.errors import GradmarkError
from gradmark.system.secrets import without_secrets
from gradmark.system.text import last_lines
from gradmark.workers.fork_requests import (
    Forget,
    Fork,
    Forked,
    ForkReply,
    Preload,
    Ready,
    Reap,
    Reaped,
)

Reply = TypeVar("Reply", bound=ForkReply)
Arguments = ParamSpec("Arguments")
Returned = TypeVar("Returned")
_BOOTSTRAP = Path(__file__).parents[1] / "child" / "bootstrap.py"
# Thread pools that start at import would not survive a fork. Workers set their own counts.
_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
    # This cache's key leaves out a custom op's registered backward, so it would replay an old one.
    "TORCHINDUCTOR_AUTOGRAD_CACHE": "0",
    "OBJC_DISABLE_INITIALIZE_FORK_SAFETY": "YES",
    # Or a preloaded module that asks whether CUDA is available would start its driver.
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
}


def _one_at_a_time(
    method: Callable[Concatenate["ForkServer", Arguments], Returned],
) -> Callable[Concatenate["ForkServer", Arguments], Returned]:
    """Each card of a sweep has a thread of its own."""

    def locked(
        server: "ForkServer", /, *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Returned:
        with server.lock:
            return method(server, *args, **kwargs)

    return locked


class ForkServer:
    """One fork server. It starts in the background, and again if it dies."""

    def __init__(self, python: str, environment: Mapping[str, str]) -> None:
        self._python, self._environment = python, environment
        self.lock = threading.RLock()
        self._start()

    @_one_at_a_time
    def fork(self, channel: int, errors: int) -> int:
        """Start a worker on these descriptors, and return its process id."""
        if self._is_closed:  # a thread that outlives an interrupt must not start it again
            raise GradmarkError("the fork server has been shut down")
        if self._was_ready and self._process.poll() is not None:
            self.close()
            self._start()
        self.wait_until_idle()
        try:
            self._connection.send(Fork())
            for descriptor in (channel, errors):
                send_handle(self._connection, descriptor, self._process.pid)
            return self._receive(Forked).pid
        except (EOFError, OSError):
            raise self._death() from None

    @_one_at_a_time
    def reap(self, pid: int) -> int | None:
        """The worker's exit code, negative for a signal; None if the server has gone too."""
        try:
            self.wait_until_idle()
            self._connection.send(Reap(pid))
            return self._receive(Reaped).exit_code
        except (EOFError, OSError, GradmarkError):
            self._process.kill()
            self._process.wait()
            return None

    @_one_at_a_time
    def forget(self, pid: int) -> None:
        with suppress(OSError):
            self._connection.send(Forget(pid))

    @_one_at_a_time
    def preload(self, modules: Iterable[str]) -> None:
        if new := [module for module in modules if module not in self._preloaded]:
            self._preloaded.update(new)
            with suppress(OSError):
                self._connection.send(Preload(tuple(new)))
                self._pending_replies += 1

    @_one_at_a_time
    def wait_until_idle(self) -> None:
        try:
            while self._pending_replies:
                self._receive(Ready)
                self._pending_replies -= 1
                self._was_ready = True
        except (EOFError, OSError):
            raise self._death() from None

    def close(self) -> None:
        """When its connection closes, the server kills its workers and exits."""
        self._is_closed = True
        with suppress(OSError), socket.socket(fileno=os.dup(self._connection.fileno())) as ours:
            ours.shutdown(socket.SHUT_RDWR)  # unlike a close, this wakes a thread that reads it
        self._connection.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(0 if self._pending_replies else 5)
        self._process.kill()
        self._process.wait()
        self._log.close()

    def _receive(self, kind: type[Reply]) -> Reply:
        reply = self._connection.recv()
        assert isinstance(reply, kind), f"expected {kind.__name__}, and got {reply}"
        return reply

    def _start(self) -> None:
        try:
            self._log = tempfile.TemporaryFile()  # noqa: SIM115
        except OSError as error:
            raise GradmarkError(f"cannot make a temporary file: {error.strerror}") from None
        ours, theirs = socket.socketpair()
        with theirs:
            self._connection = Connection(ours.detach())
            try:
                self._process = subprocess.Popen(
                    [
                        self._python,
                        "-P",
                        str(_BOOTSTRAP),
                        str(theirs.fileno()),
                        threadpoolctl.__file__,
                    ],
                    pass_fds=[theirs.fileno()],
                    env=without_secrets(self._environment) | _ENVIRONMENT,
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    stderr=self._log,
                    start_new_session=True,
                )
            except OSError as error:
                raise GradmarkError(f"cannot start {self._python}: {error.strerror}") from None
        self._pending_replies = 1
        self._was_ready = self._is_closed = False
        self._preloaded: set[str] = set()

    def _death(self) -> GradmarkError:
        self._log.seek(0)
        last_line = "".join(last_lines(self._log.read(), 1))
        return GradmarkError(f"{self._python} cannot serve workers: {last_line or 'it has ended'}")


class ForkServerPool:
    """Several fork servers, because one's workers all share its address layout and hash seed."""

    def __init__(
        self, count: int, python: str = sys.executable, environment: Mapping[str, str] = os.environ
    ) -> None:
        self.python = python
        self._members = [ForkServer(python, environment) for _ in range(count)]
        self._wanted: dict[str, None] = {}

    def __getitem__(self, round_number: int) -> ForkServer:
        return self._members[round_number % len(self._members)]

    def __len__(self) -> int:
        return len(self._members)

    def refresh(self, slot: int) -> None:
        self[slot].preload(list(self._wanted))

    def preload_for_later_rounds(self) -> None:
        """In the background. The first server stays free to fork."""
        for slot in range(1, len(self)):
            self.refresh(slot)

    def want(self, modules: Iterable[str]) -> None:
        self._wanted |= dict.fromkeys(modules)

    def wait_until_idle(self) -> None:
        """Load what workers have asked for, and wait: no server may be busy during timing."""
        for member in self._members:
            member.preload(list(self._wanted))
        for member in self._members:
            member.wait_until_idle()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        for member in self._members:
            member.close()
