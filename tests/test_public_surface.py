"""What programs may rely on. fixtures/surface.json may gain entries, and must never lose one."""

import inspect
import json
import subprocess
import sys

import pytest
import typer

import gradmark
import gradmark.history
from gradmark.cli.exit_codes import ExitCode
from gradmark.cli.main import COMMANDS, build_app
from gradmark.instruments.probes import PROBES
from gradmark.loading.settings import Settings
from gradmark.loading.suites import Sweep
from gradmark.vocabulary.comparisons import METRICS, Verdict
from gradmark.vocabulary.records import Status
from support.catalogue import FAMILIES, OPS
from support.surface import FIXTURES, PINNED


def signature(thing):
    if isinstance(thing, type) and issubclass(thing, Exception):
        return " ".join(base.__name__ for base in thing.__bases__)
    found = inspect.signature(thing)
    bare = [each.replace(annotation=each.empty) for each in found.parameters.values()]
    return str(found.replace(parameters=bare, return_annotation=found.empty))


def commands():
    for name in COMMANDS:
        command = typer.main.get_command(build_app(name)).commands[name]
        yield name, command
        yield from ((f"{name} {x}", each) for x, each in getattr(command, "commands", {}).items())


def surface():
    modules = [gradmark, gradmark.history, *FAMILIES]
    python = {f"{m.__name__}.{name}": getattr(m, name) for m in modules for name in m.__all__}
    python["gradmark.Op.implementation"] = gradmark.Op.implementation
    return {
        "python": {name: signature(thing) for name, thing in python.items()},
        "commands": {
            name: " ".join(word for each in command.params for word in each.opts)
            for name, command in commands()
        },
        "implementations": {name: " ".join(op.implementations) for name, op in OPS.items()},
        "words": {
            "settings": " ".join(Settings.model_fields),
            "sweep": " ".join(Sweep.model_fields),
            "probes": " ".join(PROBES),
            "statuses": " ".join(Status),
            "verdicts": " ".join(Verdict),
            "metrics": " ".join(METRICS),
            "exit codes": " ".join(f"{each.name}={each.value}" for each in ExitCode),
        },
    }


def keeps(part, pinned, now):
    """A signature must stay as it is, and a list of words may grow."""
    return pinned == now if part == "python" else {*pinned.split()} <= {*now.split()}


@pytest.mark.parametrize("part", ["python", "commands", "implementations", "words"])
def test_the_surface_is_as_pinned(part, pytestconfig):
    now, pinned = surface()[part], PINNED[part]
    assert [name for name in pinned if not keeps(part, pinned[name], now.get(name, ""))] == []
    if pytestconfig.getoption("pin"):
        PINNED[part] = now
        (FIXTURES / "surface.json").write_text(json.dumps(PINNED, indent=2) + "\n")
    assert now == PINNED[part], "if this is meant to be public, run `scripts/test -k pinned --pin`"


def test_every_commands_help_has_an_example():
    assert [name for name, command in commands() if "Example: " not in command.help] == []


@pytest.mark.parametrize("words", [[], ["run"], ["alerts", "accept"]], ids=str)
def test_help_loads_nothing_slow(words):
    command = [sys.executable, "-X", "importtime", "-m", "gradmark", *words, "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    loaded = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "Example: " in done.stdout and not loaded & {"torch", "numpy", "pyarrow", "rich"}
