"""Finds a stored run by what people call it."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from gradmark.model.errors import GradmarkError
from gradmark.project.git import Git, GitError
from gradmark.store.runs import StoredRun


def find_run(runs: Sequence[StoredRun], name: str, root: Path) -> StoredRun:
    """By `latest`, `latest~N`, its folder, the start of its id, or a commit's last run."""
    if not runs:
        raise GradmarkError("the store has no runs; `gradmark run` makes one")
    if match := re.fullmatch(r"latest(?:~([0-9]{1,9}))?", name, re.IGNORECASE):
        back = int(match[1] or 0)
        if back >= len(runs):
            raise GradmarkError(f"there is no {name}: the store has {len(runs)} run(s)")
        return runs[-1 - back]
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
    return ([run for run in at_commit if not run.header.dirty] or at_commit)[-1]
