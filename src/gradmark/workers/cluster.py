"""Hands jobs to the workers of a Dask cluster: one job at a time on each machine."""

import logging
import pickle
import time
import warnings
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import gradmark
from gradmark.model.errors import GradmarkError
from gradmark.model.records import Status
from gradmark.system.extras import import_extra

CONNECT_SECONDS = 10
POLL_SECONDS = 0.5
MAX_ATTEMPTS = 3  # a job that outlasts this many workers is probably what kills them


class ClusterError(GradmarkError):
    pass


@dataclass(frozen=True)
class Job:
    call: Callable[[], object]  # pickled, and called on a worker
    needs_gpu: bool


@dataclass(frozen=True)
class Undone:
    """In place of a job's result."""

    status: Status
    reason: str


@dataclass(frozen=True)
class _Seat:
    address: str
    host: str
    has_gpu: bool


class Cluster:
    """Dask would queue several jobs on one machine, so they are dealt out from here."""

    def __init__(self, address: str, patience: float) -> None:
        """`patience` is how many seconds to wait while there is no worker to do the work."""
        self._distributed = import_extra("distributed", "cluster")
        logging.getLogger("distributed").setLevel(logging.CRITICAL)
        warnings.filterwarnings("ignore", "Sending large graph")
        self._address, self._patience = address, patience
        self._has_had_gpu = False
        if not address.strip():  # Dask would start a cluster of its own
            raise ClusterError("--cluster takes a scheduler's address, such as tcp://host:8786")
        self._client = object.__new__(self._distributed.Client)
        try:
            self._client.__init__(address, timeout=CONNECT_SECONDS, set_as_default=False)
        except Exception as error:
            self._client.status = "closed"  # or its finaliser would wait 20 s, and then raise
            cause = error.__cause__ or error
            raise ClusterError(f"cannot reach a Dask scheduler at {address}: {cause}") from None

    def run(self, jobs: Sequence[Job]) -> Iterator[tuple[int, Any]]:
        """Each job's position and its result, once, as they finish."""
        waiting, losses = deque(range(len(jobs))), Counter[int]()
        running: dict[_Seat, tuple[int, Any]] = {}
        last_busy = time.monotonic()
        while waiting or running:
            seats = self._seats()
            for seat, (index, future) in list(running.items()):
                if future.done() or seat not in seats:
                    del running[seat]
                    if (reply := self._collect(future)) is not None:
                        yield index, _opened(reply, seat)
                        continue
                    losses[index] += 1
                    if losses[index] < MAX_ATTEMPTS:
                        waiting.appendleft(index)
                    else:
                        yield (
                            index,
                            Undone(Status.CRASHED, f"{MAX_ATTEMPTS} workers were lost in it"),
                        )
            for seat in seats:
                if all(seat.host != busy.host for busy in running):
                    fitting = [index for index in waiting if seat.has_gpu >= jobs[index].needs_gpu]
                    if fitting:
                        index = max(fitting, key=lambda each: jobs[each].needs_gpu)
                        waiting.remove(index)
                        running[seat] = index, self._submit(jobs[index], seat)
            if running:
                self._wait([future for _, future in running.values()])
                last_busy = time.monotonic()
            elif waiting and self._gives_up(seats, time.monotonic() - last_busy):
                undone = Undone(Status.SKIPPED, "no worker of the cluster declares a GPU")
                yield from ((index, undone) for index in waiting)
                return

    def tell_all(self, call: Callable[[], object]) -> None:
        """On every worker that can still be reached."""
        with suppress(Exception):
            if self._client.status == "running":
                self._client.run(_relay(call), on_error="ignore", callback_timeout=CONNECT_SECONDS)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with suppress(Exception):
            self._client.close(timeout=2)

    def _seats(self) -> list[_Seat]:
        """Those with a GPU first. The order is stable, so each machine keeps to one worker."""
        try:
            # Not scheduler_info, which answers from memory once the scheduler has gone.
            workers = self._client.sync(
                self._client.scheduler.identity, n_workers=-1, callback_timeout=6 * CONNECT_SECONDS
            )["workers"]
        except Exception:
            raise ClusterError(f"lost the Dask scheduler at {self._address}") from None
        seats = [
            _Seat(address, facts["host"], _declares_gpu(facts["resources"]))
            for address, facts in workers.items()
        ]
        self._has_had_gpu |= any(seat.has_gpu for seat in seats)
        return sorted(seats, key=lambda seat: (not seat.has_gpu, seat.address))

    def _submit(self, job: Job, seat: _Seat) -> Any:
        return self._client.submit(_relay(job.call), workers=[seat.address], pure=False)

    def _wait(self, futures: list[Any]) -> None:
        deadline = time.monotonic() + POLL_SECONDS
        while time.monotonic() < deadline and not any(future.done() for future in futures):
            time.sleep(POLL_SECONDS / 10)

    def _collect(self, future: Any) -> bytes | str | None:
        """None if it was lost with its worker."""
        try:
            return future.result(6 * CONNECT_SECONDS) if future.done() else None
        except (self._distributed.KilledWorker, CancelledError, OSError):
            return None
        except Exception as error:  # the job never began, as under another version of Python
            return f"{type(error).__name__}: {error}"
        finally:
            future.cancel()

    def _gives_up(self, seats: Sequence[_Seat], idle_seconds: float) -> bool:
        """With nothing running: whether to stop waiting for a worker with a GPU."""
        if not seats and idle_seconds > self._patience:
            raise ClusterError(
                f"the cluster at {self._address} has had no workers for {self._patience:g} s"
            )
        if seats and (not self._has_had_gpu or idle_seconds > self._patience):
            return True
        time.sleep(POLL_SECONDS)
        return False


def _declares_gpu(resources: dict[str, float]) -> bool:
    return any(name.casefold() == "gpu" and amount > 0 for name, amount in resources.items())


def _opened(reply: bytes | str, seat: _Seat) -> Any:
    if isinstance(reply, str):
        raise ClusterError(f"the worker at {seat.address} failed: {reply}")
    return pickle.loads(reply)


def _relay(call: Callable[[], object]) -> Callable[[], bytes | str]:
    """The call as a function that is sent by value, so that the scheduler needs no gradmark."""

    def gradmark_job(version: str, payload: bytes) -> bytes | str:
        import importlib
        import pickle

        try:
            installed = importlib.import_module("gradmark").__version__
            if installed != version:
                return f"it has gradmark {installed}, and this is {version}"
            return pickle.dumps(pickle.loads(payload)())
        except Exception as error:
            return f"{type(error).__name__}: {error}"

    return partial(gradmark_job, gradmark.__version__, pickle.dumps(call))
