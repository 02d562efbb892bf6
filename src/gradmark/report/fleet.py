"""The latest results of each machine and branch, side by side."""

import itertools
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

from gradmark.model.case import Case
from gradmark.model.errors import GradmarkError, Warn
from gradmark.model.records import Measurement, RunHeader
from gradmark.store.runs import StoredRun

MAX_PLACES = 16
MIN_SILENCE = timedelta(days=2)


@dataclass(frozen=True)
class Place:
    """One branch on one machine."""

    machine: str
    latest: RunHeader
    results: Mapping[Case, Measurement]
    quiet_days: int | None  # if its machine has not run for much longer than is usual for it


def fleet_of(runs: Sequence[StoredRun], warn: Warn) -> list[Place]:
    """Empty where there is only one place. Every machine comes before any second branch."""
    own = [run for run in runs if run.header.environment.method is None]
    latest: dict[tuple[str, str], StoredRun] = {}
    dates: dict[str, list[datetime]] = {}
    for run in own:
        for machine in {shard.header.machine for shard in run.shards}:
            latest[machine, run.header.branch or ""] = run
            dates.setdefault(machine, []).append(run.header.started)

    def priority(key: tuple[str, str]) -> tuple[bool, datetime]:
        return latest[key].header.started == dates[key[0]][-1], latest[key].header.started

    places = []
    for key in sorted(sorted(latest, key=priority)[-MAX_PLACES:]) if len(latest) > 1 else ():
        try:
            found = latest[key].read(samples=False)
        except GradmarkError as error:
            warn(str(error))
            continue
        results = {x.case: x for x in found.measurements if found.machine_of(x) == key[0]}
        quiet = _quiet_days(dates[key[0]], own[-1].header.started)
        places.append(Place(key[0], found.header, results, quiet))
    return places


def _quiet_days(dates: Sequence[datetime], newest: datetime) -> int | None:
    gaps = [(later - earlier).total_seconds() for earlier, later in itertools.pairwise(dates)]
    usual = timedelta(seconds=statistics.median(gaps[-10:] or [0]))
    silence = newest - dates[-1]
    return silence.days if silence > max(MIN_SILENCE, 3 * usual) else None
