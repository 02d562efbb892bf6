"""Finds a stored run by what people call it."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from gradmark.model.errors import GradmarkError
from gradmark.project.git import Git, GitError
from gradmark.store.runs import StoredRun, is_locked


def find_run(runs: Sequence[StoredRun], name: str, root: Path) -> StoredRun:
    """By `latest`, `latest~N`, its folder, the start of its id, or a commit: all of its runs."""
    if not runs:
        raise GradmarkError("the store has no runs; `gradmark run` makes one")
    if match := re.fullmatch(r"latest(?:~([0-9]{1,9}))?", name, re.IGNORECASE):
        back = int(match[1] or 0)
        groups = _with_imports_grouped(runs)
        if back >= len(groups):
            raise GradmarkError(f"there is no {name}: the store has {len(groups)} run(s)")
        chosen = _as_one(groups[-1 - back])
        newer = (x for x in chosen.folder.parent.iterdir() if x.name > chosen.folder.name)
        if locked := next(filter(is_locked, newer), None):
            raise GradmarkError(f"{locked} cannot be read, so {name} is not known; name a run")
        return chosen
    by_id = [
        run
        for run in runs
        if (name and run.header.run_id.startswith(name))
        or run.folder.resolve() == Path(name).resolve()
    ]
    if len(by_id) == 1:
        return by_id[0]
    if by_id:
        ids = ", ".join(run.header.run_id for run in by_id[-5:])
        raise GradmarkError(f"{len(by_id)} runs start with {name!r}, among them {ids}")
    commit = name
    with suppress(GitError):
        commit = Git(root).commit_named(name)
    at_commit = [
        run for run in runs if len(commit) > 3 and (run.header.commit or "").startswith(commit)
    ]
    if not at_commit:
        raise GradmarkError(
            f"no run has the id or commit {name!r}; the latest is {runs[-1].header.run_id}"
        )
    return _as_one([run for run in at_commit if not run.header.dirty] or at_commit[-1:])


def _as_one(runs: Sequence[StoredRun]) -> StoredRun:
    return replace(runs[-1], earlier=tuple(runs[:-1]))


def _with_imports_grouped(runs: Sequence[StoredRun]) -> list[list[StoredRun]]:
    """asv has a file for each environment, and a commit's files all have its date."""
    groups: dict[object, list[StoredRun]] = {}
    for run in runs:
        header = run.header
        is_of_a_commit = header.environment.method and header.commit
        key = (header.started, header.machine, header.commit) if is_of_a_commit else header.run_id
        groups.setdefault(key, []).append(run)
    return [*groups.values()]
