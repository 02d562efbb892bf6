"""Finds the runs, traces and caches that are old and not needed, and removes them."""

import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from gradmark.model.errors import Warn
from gradmark.nightly.thinning import dispensable_runs
from gradmark.profiling.profile import is_trace_of
from gradmark.project.layout import Project
from gradmark.project.sources import code_digest
from gradmark.store.alert_log import AlertLog
from gradmark.store.runs import stored_runs
from gradmark.system.caches import extension_cache, numba_cache
from gradmark.system.files import writing


@dataclass(frozen=True)
class Leftover:
    kind: str  # "run", "trace" or "cache"
    path: Path
    size: int  # in bytes

    def remove(self) -> None:
        with writing(self.path):
            if self.path.is_dir() and not self.path.is_symlink():
                shutil.rmtree(self.path)
            else:
                self.path.unlink(missing_ok=True)


def find_leftovers(project: Project, store: Path, before: datetime, warn: Warn) -> list[Leftover]:
    log = AlertLog(store, warn)
    runs = dispensable_runs(stored_runs(store, warn), log, before, warn)
    traces = (
        folder
        for folder in sorted({path.parent for path in store.glob("traces/*/*.pt.trace.json")})
        if not any(is_trace_of(alert.case, folder) for alert in log.open.values())
    )
    paths = {
        "run": [shard.folder for run in runs for shard in run.shards],
        "trace": [
            x for x in traces if max(y.stat().st_mtime for y in _files(x)) < before.timestamp()
        ],
        "cache": [x for x in _caches(project, store) if _last_use(x) < before.timestamp()],
    }
    return [
        Leftover(kind, path, sum(file.stat().st_size for file in _files(path)))
        for kind, its_paths in paths.items()
        for path in its_paths
    ]


def _caches(project: Project, store: Path) -> Iterator[Path]:
    current = numba_cache(project.root, code_digest(project, store))
    yield from (each for each in sorted(current.parent.glob("numba-*")) if each != current)
    yield from sorted(extension_cache().glob("*.so"))


def _last_use(path: Path) -> float:
    times = (max(x.st_atime, x.st_mtime) for x in map(Path.stat, _files(path)))
    return max(times, default=0.0)


def _files(path: Path) -> list[Path]:
    return [each for each in (path, *path.rglob("*")) if each.is_file()]
