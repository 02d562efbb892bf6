"""The pytest plugin. Every pytest run loads this file, so it imports nothing of weight."""

import re
from pathlib import Path

import pytest

from gradmark.system.text import decode_file


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("gradmark")
    group.addoption(
        "--gradmark-save", action="store_true", help="Store the suites' cases as an in-process run."
    )
    group.addoption("--gradmark-results", metavar="DIR", help="The store. Implies --gradmark-save.")


def pytest_configure(config: pytest.Config) -> None:
    saves = config.getoption("gradmark_save") or config.getoption("gradmark_results")
    if saves and config.getoption("dist", "no") != "no":
        raise pytest.UsageError(
            "a run cannot be saved under pytest-xdist, which turns timing off; add -n 0"
        )


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> pytest.Collector | None:
    """Only a suite that is asked for, by its own name or its folder's, or through `testpaths`."""
    is_named = parent.session.isinitpath(file_path)
    in_named_folder = file_path.parent.name == "suites" and parent.session.isinitpath(
        file_path.parent
    )
    if file_path.suffix.casefold() != ".toml" or not (is_named or in_named_folder):
        return None
    if not _is_a_suite(file_path):
        return None
    from gradmark.pytest_plugin.collection import SuiteCollector

    return SuiteCollector.from_parent(parent, path=file_path)


def _is_a_suite(path: Path) -> bool:
    """By its looks, so that a suite with a mistake in it is reported and not passed over."""
    start = re.sub(r"#[^\r\n]*|\s", "", decode_file(path.read_bytes(), "replace").lower())
    return start.startswith(("include=", "[[sweep]]", "[sweep]", "sweep="))
