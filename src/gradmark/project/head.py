"""Which commit and branch a project is at, and how that is related to other commits."""

import os
from dataclasses import dataclass
from pathlib import Path

from gradmark.project.git import Git, GitError, NoRepositoryError, is_dirty

USUAL_DEFAULTS = ("main", "master")
DETACHED = "(detached)"
# Where CI checks out a bare commit, these name its branch: GitHub, GitLab, Jenkins and Buildkite.
_CI_VARIABLES = (
    *("GITHUB_HEAD_REF", "GITHUB_REF_NAME", "CI_COMMIT_REF_NAME"),
    *("BRANCH_NAME", "BUILDKITE_BRANCH"),
)


@dataclass(frozen=True)
class Head:
    commit: str | None = None
    dirty: bool | None = None
    branch: str = ""


def read_head(root: Path, store: Path, default_branch: str | None = None) -> Head:
    """Empty outside a repository, and before its first commit. Any other trouble is raised."""
    git = Git(root)
    try:
        git.top_level()
    except NoRepositoryError:
        return Head()
    current = git.current_branch()
    if current and current not in git.branches():
        return Head()
    commit = git.commit_named("HEAD")
    branch = os.environ.get("GRADMARK_BRANCH") or current or _branch_of(git, default_branch)
    return Head(commit, is_dirty(root, store), branch.encode(errors="replace").decode())


@dataclass(frozen=True)
class Lineage:
    """What a night needs to know of git's history. Outside a repository there is none."""

    git: Git | None = None
    default_branch: str = ""

    @classmethod
    def of(cls, root: Path, head: Head, default_branch: str | None) -> "Lineage":
        if not head.commit:
            return cls()
        return cls(Git(root), default_branch or _default_of(Git(root)) or head.branch)

    def common_ancestor(self, commit: str) -> str | None:
        """Of this commit and HEAD. None if the clone does not show one."""
        try:
            return self.git.merge_base(commit, "HEAD") if self.git else None
        except GitError:
            return None

    def is_ancestor(self, older: str, newer: str) -> bool:
        return bool(self.git and self.git.is_ancestor(older, newer))

    def is_behind(self, head: Head, commit: str | None) -> bool:
        """Whether its branch has gone on to that commit, and has not been reset since."""
        if not (self.git and head.commit and commit) or commit == head.commit:
            return False
        is_older = self.is_ancestor(head.commit, commit)
        return is_older and head.branch in self.git.branches("--contains", commit)

    def is_on_default_branch(self, commit: str) -> bool:
        try:
            return not self.git or self.default_branch in self.git.branches("--contains", commit)
        except GitError:
            return True  # nothing shows that it belongs to another


def _default_of(git: Git) -> str | None:
    usual = (name for name in USUAL_DEFAULTS if name in git.branches())
    return git.default_of_origin() or next(usual, None)


def _branch_of(git: Git, default_branch: str | None) -> str:
    """For a detached HEAD."""
    if named := next(filter(None, map(os.environ.get, _CI_VARIABLES)), None):
        return named
    holders, default = git.branches("--contains", "HEAD"), default_branch or _default_of(git)
    if default and default in holders:
        return default
    return next(iter([*git.branches("--points-at", "HEAD"), *holders]), DETACHED)
