"""pytest-benchmark's JSON, from --benchmark-json or its own storage, back to version 2.5."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field, FiniteFloat, create_model

from gradmark.formats.importers._common import (
    MAX_RESULTS,
    ForeignRun,
    Number,
    Unit,
    disambiguate,
    facts,
    foreign_case,
    measured,
    moment_of,
)
from gradmark.model.case import Case
from gradmark.model.metrics import METRICS, REPORTED, TIMES, Kind
from gradmark.model.records import Measurement

TOOL = "pytest-benchmark"
_SECONDS = Unit(1, is_size=False)
_WRAPPED = re.compile(r"UNSERIALIZABLE\[(.*)\]", re.DOTALL)
_Size = Annotated[int, Field(ge=0, lt=2**62)] | None
_FIGURES: dict[str, Any] = {
    name: (_Size if METRICS[name].kind is Kind.MEMORY else FiniteFloat | None, None)
    for name in REPORTED
    if name not in TIMES
}
_Figures = create_model("_Figures", **_FIGURES)


class _OwnCase(BaseModel, extra="allow"):
    """The axes that format 1 lacks are left for `Case.from_json` to check."""

    threads: Annotated[int, Field(ge=0, le=2**16)]
    op: str
    implementation: str
    shape: list[Annotated[int, Field(ge=0, lt=2**63)]]
    dtype: str
    device: str
    params: dict[str, Any]


class _Extra(BaseModel):
    """The `extra_info` of gradmark's own plugin and exports, which also holds `_Figures`."""

    gradmark_case: _OwnCase


class _Stats(BaseModel):
    median: Number | None = None


class _Benchmark(BaseModel):
    name: str
    fullname: str | None = None
    params: dict[str, Any] | None = None
    extra_info: dict[str, Any] | None = None
    stats: _Stats | None = None


class _File(BaseModel):
    benchmarks: Annotated[list[_Benchmark], Field(max_length=MAX_RESULTS)]
    moment: Annotated[Any, Field(alias="datetime")]
    machine_info: dict[str, Any] | None = None
    commit_info: dict[str, Any] | None = None


def read(document: Mapping[str, Any], path: Path) -> list[ForeignRun] | None:
    if "benchmarks" not in document or not {"machine_info", "commit_info"} & document.keys():
        return None
    file = _File.model_validate(document)
    machine, commit = file.machine_info or {}, file.commit_info or {}
    python, cpu = str(machine.get("python_version") or ""), machine.get("cpu")
    # As in its own storage, each Python has a history of its own.
    interpreter = [machine.get("python_implementation"), ".".join(python.split(".")[:2])]
    implementation = "-".join(map(str, filter(None, interpreter))) or "python"
    found = [_measurement(each, implementation) for each in file.benchmarks]
    environment = facts(
        machine=machine.get("node") or "unknown",
        method=TOOL,
        cpu=cpu.get("brand_raw") or cpu.get("brand") if isinstance(cpu, dict) else None,
        system=f"{machine.get('system') or ''} {machine.get('release') or ''}".strip(),
        python=python,
    )
    revision = str(commit.get("id"))
    is_known = re.fullmatch("[0-9a-fA-F]{4,64}", revision)  # outside git it is "unversioned"
    return [
        ForeignRun(
            moment_of(file.moment),
            revision if is_known else None,
            bool(commit.get("dirty")) if is_known else None,
            environment,
            disambiguate(found, [_test_and_id(each)[1] for each in file.benchmarks]),
            is_an_export=all("gradmark_case" in (x.extra_info or {}) for x in file.benchmarks),
        )
    ]


def _measurement(benchmark: _Benchmark, implementation: str) -> Measurement:
    median = benchmark.stats.median if benchmark.stats else None
    if "gradmark_case" not in (benchmark.extra_info or {}):
        op, _ = _test_and_id(benchmark)
        return measured(
            foreign_case(op, implementation, _params(benchmark)), median, _SECONDS, TOOL
        )
    fields = _Extra.model_validate(benchmark.extra_info).gradmark_case.model_dump()
    params = foreign_case("", "", {"all": fields["params"]}).params.values["all"]
    case = Case.from_json({**fields, "params": params})
    figures = _Figures.model_validate(benchmark.extra_info).model_dump()
    return replace(measured(case, median, _SECONDS, TOOL), **figures)


def _test_and_id(benchmark: _Benchmark) -> tuple[str, str]:
    name = benchmark.fullname or benchmark.name
    bracket = name.find("[", name.find("::") + 1)
    return (name[:bracket], name[bracket + 1 :].removesuffix("]")) if bracket > 0 else (name, "")


def _params(benchmark: _Benchmark) -> dict[str, Any]:
    """Values where they are known, since an id such as shape0 shifts when the list does."""
    label, params = _test_and_id(benchmark)[1], {}
    needs_label = bool(label) and not benchmark.params
    for name, value in (benchmark.params or {}).items():
        label, is_positional = re.subn(rf"(^|-){re.escape(name)}\d+(?=-|$)", "", label)
        wrapped = _WRAPPED.fullmatch(value) if isinstance(value, str) else None
        if not wrapped:
            params[name] = value
        elif is_positional or not label or re.fullmatch(r"torch\.\w+", wrapped[1]):
            params[name] = wrapped[1]
        else:  # its author gave it an id, which outlasts a change to its repr
            needs_label = True
    return params | ({"id": label.strip("-")} if needs_label else {})
