"""The wheel, in a new environment outside the checkout: read-only, and with no extras."""

import importlib.metadata
import socket
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from support.projects import CHECKOUT, obeying_permissions


def needed_by(requirements, found):
    for requirement in map(Requirement, requirements or ()):
        if not requirement.marker or requirement.marker.evaluate({"extra": ""}):
            distribution = importlib.metadata.distribution(requirement.name)
            if distribution.name not in found:
                found[distribution.name] = distribution
                needed_by(distribution.requires, found)
    return found


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    """The dependencies that the wheel declares are linked in, which spares a second torch."""
    folder = tmp_path_factory.mktemp("installed")
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder],
        cwd=CHECKOUT,
        check=True,
    )
    (wheel,) = folder.glob("*.whl")
    venv.create(folder / "venv", symlinks=True)
    python = folder / "venv/bin/python"
    subprocess.run(
        [
            sys.executable,
            "-m",
            "pip",
            "--python",
            python,
            "install",
            "-q",
            "--no-deps",
            "--no-index",
            wheel,
        ],
        check=True,
    )
    site = Path(sysconfig.get_path("purelib", vars={"base": folder / "venv"}))
    (ours,) = importlib.metadata.distributions(path=[str(site)])
    subprocess.run(["chmod", "-R", "a-w", site / "gradmark"], check=True)
    for distribution in needed_by(ours.requires, {}).values():
        for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (site / top).exists():
                (site / top).symlink_to(distribution.locate_file(top))
    yield wheel, python, site
    subprocess.run(["chmod", "-R", "u+w", site / "gradmark"], check=True)


@pytest.fixture
def user(project, environment):
    project.prefix += obeying_permissions()
    project.command = [environment[1].with_name("gradmark")]
    return project


def test_it_is_pure_python_and_holds_its_sources_and_types(environment):
    wheel, _, _ = environment
    names = zipfile.ZipFile(wheel).namelist()
    assert wheel.name.endswith("py3-none-any.whl")
    assert {"gradmark/py.typed", "gradmark/ops/_common/simd.h", "gradmark/suites/quick.toml"} <= {
        *names
    }
    assert not [
        name for name in names if "__pycache__" in name or name.startswith(("ops/", "tests/"))
    ]


def test_built_in_ops_the_example_and_another_packages_op_all_run(user, environment, tmp_path):
    _, _, site = environment
    (site / "theirs.py").write_text(
        "import torch, gradmark\n"
        "def register():\n"
        "    op = gradmark.Op('sine', inputs=lambda s: (torch.randn(s),), reference=torch.sin)\n"
        "    op.implementation('theirs')(torch.sin)\n"
    )
    (site / "theirs-1.dist-info").mkdir()
    (site / "theirs-1.dist-info/METADATA").write_text("Name: theirs\nVersion: 1\n")
    (site / "theirs-1.dist-info/entry_points.txt").write_text(
        "[gradmark.ops]\na = theirs:register\nb = no_such_module\n"
    )
    user.write("suites/other.toml", '[[sweep]]\nop = "sine"\nshape = "64x64"')
    assert user.gradmark("init").code == 0
    before = set(site.glob("gradmark/**/*"))
    ops = [
        "--op",
        "reduce_max",
        "--op",
        "softsign",
        "--op",
        "sine",
        "--shape",
        "256x1024",
        "--shape",
        "64x64",
    ]
    outcome = user.gradmark("run", "quick", "softsign", "other", *ops, "--json")
    assert outcome.code == 0, outcome.out
    assert "no_such_module failed to load" in outcome.err
    ran = {
        pair for pair, row in outcome.by("op", "implementation").items() if row["status"] == "ok"
    }
    assert ran >= {
        ("sine", "theirs"),
        ("softsign", "eager"),
        *((op, x) for op in ("reduce_max", "softsign") for x in ("numba", "cpp")),
    }
    assert set(site.glob("gradmark/**/*")) == before
    assert user.gradmark("report").code == 0


def test_a_missing_extra_names_its_install_command(user):
    with socket.socket() as taken:
        taken.bind(("127.0.0.1", 0))
        outcome = user.gradmark("run", "--cluster", f"tcp://127.0.0.1:{taken.getsockname()[1]}")
    assert outcome.code == 2 and "pip install 'gradmark[cluster]'" in outcome.err
