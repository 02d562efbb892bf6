"""A Dask worker's side of `sharing`: it unpacks and builds the project, and does one task."""

import os
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock

from gradmark.config.settings import Settings
from gradmark.model.case import Case
from gradmark.model.findings import Review
from gradmark.model.records import Status
from gradmark.project.revisions import RevisionBuildError, build
from gradmark.project.sources import Parcel
from gradmark.runner.plan import Plan, prepare
from gradmark.runner.progress import ShareDone
from gradmark.workers.cluster import Undone
from gradmark.workers.parent.fork_server_pool import Interpreters

Result = TypeVar("Result")
Task = Callable[[Sequence[Plan], Sequence[Case], ShareDone], Result]
IDLE_SECONDS = 300  # after which a worker gives up on a main process that has gone quiet
_SET_BY_DASK = ("PYTHONHASHSEED", "MALLOC_TRIM_THRESHOLD_")  # both would change what is measured


@dataclass(frozen=True)
class Errand:
    """A task on its way to a Dask worker, which calls it."""

    session: str
    task: Task[Any]
    sides: tuple[tuple[Parcel, tuple[Review, ...]], ...]
    settings: Settings
    cases: Sequence[Case]

    def __call__(self) -> Any:
        # Other workers and other runs on this machine wait here.
        machine = FileLock(Path(tempfile.gettempdir(), f"gradmark-{os.getuid()}.lock"))
        with machine, _site_for(self.session, self.settings) as site:
            plans = []
            for parcel, reviews in self.sides:
                plan = site.plan_for(parcel)
                if isinstance(plan, Undone):
                    return plan
                plans.append(replace(plan.with_cases(self.cases), reviews=reviews))
            return self.task(plans, self.cases, lambda share: None)


class _Site:
    """What a Dask worker keeps between the errands of one run: fork servers and built copies."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._stack = settings, ExitStack()
        self._plans: dict[Parcel, Plan | Undone] = {}
        self.timer: threading.Timer | None = None
        environment = {name: x for name, x in os.environ.items() if name not in _SET_BY_DASK}
        interpreters = Interpreters(settings.interpreters, environment=environment)
        self._interpreters = self._stack.enter_context(interpreters)

    def plan_for(self, parcel: Parcel) -> Plan | Undone:
        if parcel not in self._plans:
            folder = tempfile.TemporaryDirectory(prefix="gradmark-", ignore_cleanup_errors=True)
            project = parcel.unpack(Path(self._stack.enter_context(folder)))
            try:
                if self._settings.build:
                    build(project, self._settings.build, sys.executable, "the project on a worker")
                self._plans[parcel] = prepare(project, self._settings, self._interpreters)
            except RevisionBuildError as error:
                self._plans[parcel] = Undone(Status.ERROR, str(error))
        return self._plans[parcel]

    def close(self) -> None:
        self._stack.close()


_idle_sites: dict[str, _Site] = {}  # by session


@contextmanager
def _site_for(session: str, settings: Settings) -> Iterator[_Site]:
    site = _take_site(session) or _Site(settings)
    try:
        yield site
    except BaseException:
        site.close()
        raise
    site.timer = threading.Timer(IDLE_SECONDS, dismiss, [session])
    site.timer.daemon = True
    _idle_sites[session] = site
    site.timer.start()


def _take_site(session: str) -> _Site | None:
    site = _idle_sites.pop(session, None)
    if site and site.timer:
        site.timer.cancel()
    return site


def dismiss(session: str) -> None:
    if site := _take_site(session):
        site.close()
