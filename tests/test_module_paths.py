"""Modules and folders that are named in strings or found by position, which no linter follows."""

import importlib
import importlib.metadata
import pkgutil
import re
from pathlib import Path

import pytest

import gradmark
from gradmark.cli.main import COMMANDS
from gradmark.model.errors import describe_exception
from gradmark.project import isolation, layout
from gradmark.workers.protocol import PRELOADABLE
from support.projects import CHECKOUT

PACKAGE = CHECKOUT / "src/gradmark"
DOTTED = {
    name
    for path in PACKAGE.rglob("*.py")
    for name in re.findall(r'"(gradmark\.\w[\w.:]*)"', path.read_text())
}


@pytest.mark.parametrize("name", [*gradmark.__all__, "history"])
def test_a_public_name_resolves(name):
    assert getattr(gradmark, name).__name__.endswith(name)


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_resolves(command):
    assert callable(pkgutil.resolve_name(f"gradmark.cli.{COMMANDS[command]}"))


@pytest.mark.parametrize("name", sorted(DOTTED))
def test_a_path_in_a_string_resolves(name):
    assert pkgutil.resolve_name(name)


@pytest.mark.parametrize("name", PRELOADABLE)
def test_a_preloaded_module_exists(name):
    """The fork server ignores one that fails, which would only make every worker slower."""
    assert importlib.import_module(name).__name__ == name


def test_the_package_and_the_built_in_ops_are_found():
    assert layout.PACKAGE == isolation._ENGINE == PACKAGE
    assert layout.BUILT_IN_ROOT == CHECKOUT


def test_an_error_is_placed_in_the_callers_file_and_not_in_gradmarks():
    with pytest.raises(TypeError) as caught:
        gradmark.linear_transpose(abs, 1)
    assert f"({Path(__file__).name}, line" in describe_exception(caught.value)


def test_the_installed_version_is_the_one_that_cluster_workers_compare():
    assert importlib.metadata.version("gradmark") == gradmark.__version__
