"""The command's handle on the script's process, which records and then forks the workers."""

import os
import signal
import socket
import subprocess
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from multiprocessing.connection import Connection
from multiprocessing.reduction import send_handle
from typing import Self

from gradmark.audit.protocol import Launch, Recording
from gradmark.model.records import Status
from gradmark.system.processes import signal_group
from gradmark.workers.fork_requests import Fork, Reap
from gradmark.workers.parent.worker import Worker
from gradmark.workers.protocol import CaseError

_STOPPING_S = 60  # it imports the checker, and may have to finish a long kernel first


class ScriptProcess:
    """To a `Worker` it is a pool of one fork server.

    Where it cannot fork it is the worker itself, and after a crash the script is run again.
    """

    def __init__(self, launch: Launch, timeout: float) -> None:
        self._launch, self._timeout = launch, timeout
        self._lasting: Worker | None = None

    def __enter__(self) -> Self:
        try:
            self.recording = self._record()
        except BaseException:
            self._kill()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        self._kill()

    @contextmanager
    def worker(self) -> Iterator[Worker]:
        if self.recording.can_fork:
            with Worker(self) as worker:
                yield worker
            return
        if self._lasting is None or not self._lasting.is_alive:
            self._lasting = Worker(self)
        try:
            yield self._lasting
        except CaseError as error:
            if error.status is not Status.SKIPPED:  # an error on a card may be sticky
                self._lasting.close()
            raise

    def __getitem__(self, round_number: int) -> Self:
        return self

    def want(self, modules: Iterable[str]) -> None:
        """The script has loaded whatever its functions need."""

    def fork(self, channel: int, errors: int) -> int:
        if self._process.poll() is not None:
            self._kill()
            self._record()
        try:
            self._connection.send(Fork())
            for descriptor in (channel, errors):
                send_handle(self._connection, descriptor, self._process.pid)
            return int(self._connection.recv().pid)
        except (EOFError, OSError):
            raise CaseError(Status.SKIPPED, "the script failed when it was run again") from None

    def reap(self, pid: int) -> int | None:
        if pid == self._process.pid:
            return self._process.wait()
        with suppress(EOFError, OSError):
            self._connection.send(Reap(pid))
            return int(self._connection.recv().exit_code)
        return None

    def forget(self, pid: int) -> None:
        self.reap(pid)

    def _record(self) -> Recording:
        ours, theirs = socket.socketpair()
        with theirs:
            self._connection = Connection(ours.detach())
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "gradmark.audit.child.launch", str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdout=sys.__stderr__,
                start_new_session=True,  # so that its data loaders can be ended with it
            )
        self._connection.send(self._launch)
        recording, stalled = Recording(), None
        while not recording.has_stopped:
            if not self._wait(_STOPPING_S if stalled else self._timeout):
                if stalled:
                    return replace(recording, failure=f"{stalled}, and would not stop")
                stalled = f"made no backward pass for {self._timeout:g} s (see --timeout)"
                os.kill(self._process.pid, signal.SIGVTALRM)
                continue
            try:
                if not self._connection.poll():
                    raise EOFError
                recording = self._connection.recv()
            except (EOFError, OSError):
                return replace(recording, failure=self._cause_of_death())
        return replace(recording, failure=recording.failure or stalled)

    def _wait(self, seconds: float) -> bool:
        """For a message or for its death, which a data loader's open socket would hide."""
        for _ in range(max(round(seconds / 0.2), 1)):
            if self._connection.poll(0.2) or self._process.poll() is not None:
                return True
        return False

    def _cause_of_death(self) -> str:
        code = self._process.wait()
        return f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with {code}"

    def _kill(self) -> None:
        self._connection.close()
        signal_group(self._process.pid, signal.SIGKILL)
        self._process.wait()
