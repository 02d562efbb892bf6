"""Checks out and builds revisions of the project, so that they can be measured."""

import os
import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from gradmark.config.filters import Selection
from gradmark.config.settings import Settings
from gradmark.config.suites import Suite, expand
from gradmark.model.case import Case
from gradmark.model.catalogue import Catalogue
from gradmark.model.commits import short_commit
from gradmark.model.errors import GradmarkError
from gradmark.project.layout import Project
from gradmark.project.revisions import Repository, build, use_ops_of
from gradmark.project.sources import pack
from gradmark.runner.plan import Plan, prepare
from gradmark.workers.cluster import Cluster
from gradmark.workers.parent.fork_server_pool import ForkServerPool


@dataclass(frozen=True)
class Checkouts:
    project: Project
    settings: Settings
    repository: Repository
    cluster: Cluster | None = None
    has_todays_ops: bool = False  # every revision gets the working tree's ops/

    @contextmanager
    def open(self, commit: str | None, fork_servers: ForkServerPool) -> Iterator[Plan]:
        """A plan with no cases yet, for a commit or, with None, for the working tree."""
        with self.repository.checkout(commit, self.settings.store) as copy:
            if commit and self.has_todays_ops:
                use_ops_of(self.project, copy, self.settings.store)
            # Pack before building, since each cluster worker builds for its own machine.
            archive = pack(copy, self.settings.store) if self.cluster else None
            if self.settings.build:
                build(copy, self.settings.build, fork_servers.python, revision_label(commit))
            plan = prepare(copy, self.settings, fork_servers)
            yield replace(plan, cluster=self.cluster, archive=archive)


def revision_label(commit: str | None) -> str:
    return short_commit(commit) if commit else "the working tree"


def find_python(given: str | None) -> str:
    found = shutil.which(given) if given else sys.executable
    if not found:
        raise GradmarkError(f"--base-python: {given} is not a program")
    return os.path.abspath(found)  # noqa: PTH100  Resolving a link would leave its environment.


def cases_on_either(plans: Sequence[Plan], suites: list[Suite], selection: Selection) -> list[Case]:
    """A name in a suite needs to be known on one side only."""
    merged = Catalogue(broken=tuple(each for plan in plans for each in plan.catalogue.broken))
    for plan in plans:
        for name, op in plan.catalogue.ops.items():
            other = merged.ops.get(name, op)
            known = None
            if op.known_params is not None and other.known_params is not None:
                known = op.known_params | other.known_params
            both = {**other.implementations, **op.implementations}
            joined = replace(
                op, implementations=both, known_params=known, dims=op.dims or other.dims
            )
            merged = replace(merged, ops={**merged.ops, name: joined})
    renamed = map(plans[-1].catalogue.aliases.current, expand(suites, merged))
    return selection.apply(list(dict.fromkeys(renamed)))
