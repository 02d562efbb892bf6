"""Copies of revisions, and what git says of a tree, in real repositories."""

import shutil

import pytest

from gradmark.project.git import GitError
from gradmark.project.head import Head, read_head
from gradmark.project.layout import Project as Layout
from gradmark.project.revisions import Repository
from support.projects import Project

LOCAL = ("-c", "protocol.file.allow=always")


def exported(project, commit, name):
    with Repository.of(Layout(project.root)).checkout(commit, project.root / "results") as copy:
        return (copy.root / name).read_text()


def head_of(project):
    return read_head(project.root, project.root / "results")


@pytest.fixture
def parent(project, tmp_path):
    """With a submodule at lib/, of which `first` has an earlier commit."""
    library = Project(tmp_path / "library")
    library.write("kernel.py", "old")
    library.commit()
    project.commit()
    project.git(*LOCAL, "submodule", "add", library.root.as_uri(), "lib")
    project.first = project.commit()
    library.write("kernel.py", "new")
    library.commit()
    project.git(*LOCAL, "submodule", "update", "--remote")
    project.commit()
    return project


@pytest.mark.parametrize("change", [("mv", "lib", "vendored"), ("rm", "lib")], ids=" ".join)
def test_a_submodule_that_has_moved_or_gone_is_still_exported(parent, change):
    parent.git(*change)
    parent.commit()
    assert exported(parent, parent.first, "lib/kernel.py") == "old"


def test_a_shallow_submodule_is_an_error_that_names_the_remedy(parent, tmp_path):
    parent.git(*LOCAL, "clone", "--recurse-submodules", "--shallow-submodules", ".", "../clone")
    parent.root = tmp_path / "clone"
    with pytest.raises(GitError, match="fetch --unshallow"):
        exported(parent, parent.first, "lib/kernel.py")


def test_no_setting_hides_a_change_in_a_submodule(parent):
    parent.git("config", "submodule.lib.ignore", "all")
    assert head_of(parent).dirty is False
    parent.write("lib/kernel.py", "edited")
    assert head_of(parent).dirty is True


@pytest.mark.parametrize("kind", ["lfs", "rot13"])
def test_a_commits_own_attributes_decide_its_filters(project, kind):
    if kind == "lfs" and not shutil.which("git-lfs"):
        pytest.skip("needs git-lfs")
    project.commit()
    if kind == "lfs":
        project.git("lfs", "install", "--local")
    for step in ("clean", "smudge"):
        project.git("config", f"filter.rot13.{step}", "tr a-z n-za-m")
    project.write(".gitattributes", f"*.bin filter={kind}")
    project.write("table.bin", "weights")
    old = project.commit()
    project.git("rm", ".gitattributes", "table.bin")
    project.commit()
    assert project.git("show", f"{old}:table.bin") != "weights"
    assert exported(project, old, "table.bin") == "weights"
    assert project.git("status", "--porcelain") == ""


def test_the_branch_is_known_however_it_was_checked_out(project, monkeypatch):
    monkeypatch.setattr("gradmark.project.head._CI_VARIABLES", ("A_CI_BRANCH",))
    assert head_of(project) == Head()
    project.git("init", "--initial-branch=main")
    assert head_of(project) == Head()
    project.commit()
    project.git("switch", "--create", "side/one")
    project.commit()
    assert head_of(project).branch == "side/one"
    for revision in ("side/one", "main"):
        project.git("switch", "--detach", revision)
        assert head_of(project).branch == revision
    monkeypatch.setenv("A_CI_BRANCH", "release")
    assert head_of(project).branch == "release"


def test_a_tracked_file_outside_the_projects_folder_counts(project):
    project.write("lib/kernel.py", "old")
    root = project.write("bench/ops/mine.py", "").parents[1]
    project.commit()
    project.write("notes.txt", "untracked")
    assert read_head(root, root / "results").dirty is False
    project.write("lib/kernel.py", "new")
    assert read_head(root, root / "results").dirty is True
