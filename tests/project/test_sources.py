"""Which files count as a project's code, with git and without."""

import pytest

from gradmark.project.layout import Project
from gradmark.project.revisions import Repository
from gradmark.project.sources import code_digest, pack

CODE = ["helper.py", "ops/act.py", "csrc/norm/kernel.cpp"]
NOT_CODE = [".env", "results/run/a.py", "venv/pyvenv.cfg", "venv/lib.py", "data/big.bin"]


@pytest.fixture(params=["git", "no git"])
def tree(project, request):
    for name in (*CODE, *NOT_CODE, "ops/table.txt"):
        project.write(name, "1")
    (project.root / "ops/linked").symlink_to("../csrc")
    (project.root / "ops/loop").symlink_to(".")
    if request.param == "git":
        project.git("init")
        project.write(".gitignore", "data/")
    return project


def test_the_digest_follows_the_code_alone(tree):
    def changes_with(name):
        before = code_digest(Project(tree.root), tree.root / "results")
        tree.write(name, "2")
        return code_digest(Project(tree.root), tree.root / "results") != before

    assert list(filter(changes_with, [*CODE, *NOT_CODE])) == CODE


def test_an_archive_holds_the_code_and_what_lies_beside_it(tree, tmp_path):
    tree.write("ops/tls.pem", "-----BEGIN CERTIFICATE-----\n...\n-----BEGIN EC PRIVATE KEY-----")
    copy = pack(Project(tree.root), tree.root / "results").unpack(tmp_path / "there").root
    found = {str(path.relative_to(copy)) for path in copy.rglob("*") if path.is_file()}
    wanted = {*CODE, "pyproject.toml", "ops/table.txt", "ops/linked/norm/kernel.cpp"}
    assert {name for name in found if "loop" not in name} == wanted


def test_the_working_trees_copy_keeps_hidden_files_and_no_environment(project):
    for name in (".flags", "ops/act.py", "gone.py", "results/run/a.py"):
        project.write(name, "1")
    project.commit()
    (project.root / "gone.py").unlink()
    for name in ("new.py", "venv/pyvenv.cfg", "venv/lib/a.py", "env/conda-meta/a", "env/lib/a.py"):
        project.write(name, "1")
    with Repository.of(Project(project.root)).checkout(None, project.root / "results") as copy:
        found = {str(x.relative_to(copy.root)) for x in copy.root.rglob("*") if x.is_file()}
    assert found == {".flags", ".gitignore", "pyproject.toml", "ops/act.py", "new.py"}
