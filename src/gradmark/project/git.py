"""What git knows of a project."""

import os
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from gradmark.model.errors import GradmarkError
from gradmark.system.text import last_lines

ERROR_LINES_SHOWN = 20
_OUTPUTS = (".html", ".md", ".xml", ".log", ".out")  # untracked, these are no change of code


class GitError(GradmarkError):
    pass


@dataclass(frozen=True)
class Git:
    """Every git command that gradmark runs. None of them writes to the user's repository."""

    folder: Path

    def top_level(self) -> Path:
        return Path(self._run("rev-parse", "--show-toplevel"))

    def prefix(self) -> str:
        """The folder's path from the top level."""
        return self._run("rev-parse", "--show-prefix")

    def is_shallow(self) -> bool:
        return self._run("rev-parse", "--is-shallow-repository") == "true"

    def commit_named(self, revision: str) -> str:
        return self._run("rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}")

    def subject(self, commit: str) -> str:
        return self._run("show", "--no-patch", "--no-show-signature", "--format=%s", commit)

    def is_ancestor(self, older: str, newer: str) -> bool:
        try:
            self._run("merge-base", "--is-ancestor", older, newer)
        except GitError:
            return False
        return True

    def bisection_order(self, bad: str, goods: Sequence[str]) -> list[str]:
        """The commits between them. Those that would split the rest most evenly come first."""
        listed = self._run("rev-list", "--bisect-all", bad, "--not", *goods)
        return [commit for line in listed.splitlines() if (commit := line.split()[0]) != bad]

    def working_files(self) -> list[Path]:
        """What git tracks or would add, relative to the folder. A submodule is one name."""
        names = self._run("ls-files", "-z", "--cached", "--others", "--exclude-standard")
        return sorted({Path(name) for name in names.split("\0") if name})

    def changes(self, excluded: Sequence[str]) -> list[str]:
        """The entries of `git status --porcelain` under the folder, less these pathspecs."""
        entries = self._run("status", "--porcelain", "-z", "-uall", "--", ".", *excluded)
        return list(filter(None, entries.split("\0")))

    def export(self, commit: str, target: Path, index: Path) -> None:
        """Through an index of its own. `git archive` would leave out files marked export-ignore."""
        private = {"GIT_INDEX_FILE": str(index)}
        whole = ("-c", "core.sparseCheckout=false", "-c", "core.splitIndex=false")
        self._run(*whole, "read-tree", commit, **private)
        self._run(*whole, "checkout-index", "--all", f"--prefix={target}/", **private)

    def submodules(self, commit: str) -> dict[str, str]:
        """Each one's commit, by its path."""
        entries = (x.partition("\t") for x in self._run("ls-tree", "-r", "-z", commit).split("\0"))
        return {name: mode.split()[-1] for mode, _, name in entries if mode.startswith("160000")}

    def _run(self, *arguments: str, **variables: str) -> str:
        # Without this, even `git status` rewrites the user's index.
        environment = os.environ | {"GIT_OPTIONAL_LOCKS": "0"} | variables
        try:
            done = subprocess.run(
                ["git", *arguments],
                cwd=self.folder,
                env=environment,
                stdin=subprocess.DEVNULL,
                capture_output=True,
            )
        except FileNotFoundError:
            raise GitError("git is not installed") from None
        if done.returncode:
            message = "\n".join(last_lines(done.stderr, ERROR_LINES_SHOWN))
            raise GitError(f"git {arguments[0]}: {message}")
        return os.fsdecode(done.stdout).removesuffix("\n")


def commit_and_dirty(root: Path, store: Path) -> tuple[str | None, bool | None]:
    """HEAD, and whether the project differs from it, stored runs, caches and reports aside."""
    git, excluded = Git(root), [":(exclude,glob)**/__pycache__/**"]
    if store.resolve().is_relative_to(root) and store.resolve() != root:
        excluded.append(f":(exclude,literal){store.resolve().relative_to(root)}")
    try:
        commit, top = git.commit_named("HEAD"), git.top_level()
        return commit, not all(_is_output(change, top) for change in git.changes(excluded))
    except GitError:
        return None, None


def _is_output(change: str, top: Path) -> bool:
    """An untracked report, or a file that the shell has just made for this command's output."""
    path = top / change[3:]
    is_empty = path.suffix != ".py" and path.is_file() and not path.stat().st_size
    return change.startswith("??") and (change.endswith(_OUTPUTS) or is_empty)
