"""What git knows of a project."""

import os
import subprocess
from pathlib import Path

from gradmark.model.errors import GradmarkError

_OUTPUTS = (".html", ".md", ".xml", ".log", ".out")  # untracked, these are no change of code


class GitError(GradmarkError):
    pass


def git(folder: Path, *arguments: str, **variables: str) -> str:
    # Without this, even `git status` rewrites the user's index.
    environment = os.environ | {"GIT_OPTIONAL_LOCKS": "0"} | variables
    try:
        done = subprocess.run(
            ["git", *arguments],
            cwd=folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
        )
    except FileNotFoundError:
        raise GitError("git is not installed") from None
    if done.returncode:
        raise GitError(f"git {arguments[0]}: {done.stderr.decode(errors='replace').strip()}")
    return os.fsdecode(done.stdout).removesuffix("\n")


def commit_named(folder: Path, revision: str) -> str:
    return git(folder, "rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}")


def working_files(folder: Path) -> list[Path]:
    """What git tracks or would add, relative to the folder. A submodule is one name."""
    names = git(folder, "ls-files", "-z", "--cached", "--others", "--exclude-standard")
    return sorted({Path(name) for name in names.split("\0") if name})


def _is_output(change: str, top: Path) -> bool:
    """An untracked report, or a file that the shell has just made for this command's output."""
    path = top / change[3:]
    is_empty = path.suffix != ".py" and path.is_file() and not path.stat().st_size
    return change.startswith("??") and (change.endswith(_OUTPUTS) or is_empty)


def commit_and_dirty(root: Path, store: Path) -> tuple[str | None, bool | None]:
    """HEAD, and whether the project differs from it, stored runs, caches and reports aside."""
    ignored = [":(exclude,glob)**/__pycache__/**"]
    if store.resolve().is_relative_to(root) and store.resolve() != root:
        ignored.append(f":(exclude,literal){store.resolve().relative_to(root)}")
    try:
        commit = git(root, "rev-parse", "--verify", "HEAD")
        changes = git(root, "status", "--porcelain", "-z", "-uall", "--", ".", *ignored).split("\0")
        top = Path(git(root, "rev-parse", "--show-toplevel"))
        return commit, any(change and not _is_output(change, top) for change in changes)
    except GitError:
        return None, None
