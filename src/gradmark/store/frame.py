"""Measurements as a pandas DataFrame."""

import os
import warnings
from collections.abc import Sequence
from pathlib import Path

import pandas as pd
import pyarrow as pa

from gradmark.model.environment import ISOLATED
from gradmark.model.errors import GradmarkError
from gradmark.model.records import Run, RunHeader
from gradmark.store.rows import ADDED, SCHEMA, SUMMARY, to_summary
from gradmark.store.runs import stored_runs
from gradmark.store.series import headers_by_row

_BEFORE = pa.schema(
    {"run_id": pa.string(), "started": pa.timestamp("us", "UTC"), "commit": pa.string()}
)
_AFTER = pa.schema({"machine": pa.string(), "method": pa.string()})


def load(results: str | os.PathLike[str] = "results", *, samples: bool = False) -> pd.DataFrame:
    """Every stored measurement, one row per run and case, oldest run first.

    `shape` is a tuple and `params` is JSON text, so that both can be grouped by. What was not
    measured is null. A run that cannot be read is left out, with a warning.

    Args:
        results: The store's folder.
        samples: Add a `samples` column, with the raw timings of each process and turn.
    """
    columns = [*SUMMARY, "samples"] if samples else [*SUMMARY]
    tables = [pa.schema([*_BEFORE, *map(SCHEMA.field, columns), *_AFTER]).empty_table()]
    problems: list[str] = []
    for run in stored_runs(Path(results).expanduser(), problems.append):
        try:
            table = run.table([*columns, "environment"])
            tables.append(_with_headers(table.select(columns), *headers_by_row(run, table)))
        except GradmarkError as error:
            problems.append(str(error))
    for problem in problems:
        warnings.warn(problem, stacklevel=2)
    return _to_pandas(pa.concat_tables(tables))


def to_frame(run: Run) -> pd.DataFrame:
    """What `load` would give for this run alone."""
    rows = list(map(to_summary, run.measurements))
    table = pa.Table.from_pylist(rows, pa.schema(map(SCHEMA.field, SUMMARY)))
    return _to_pandas(_with_headers(table, [run.header], [0] * len(rows)))


def _with_headers(table: pa.Table, headers: Sequence[RunHeader], places: object) -> pa.Table:
    facts = [
        {
            "run_id": header.run_id,
            "started": header.started,
            "commit": header.commit,
            "machine": header.environment.machine,
            "method": header.environment.method or ISOLATED,
        }
        for header in headers
    ]
    before, after = (
        pa.Table.from_pylist(facts, schema).take(pa.array(places, pa.int32()))
        for schema in (_BEFORE, _AFTER)
    )
    schema = pa.schema([*_BEFORE, *table.schema, *_AFTER])
    return pa.Table.from_arrays([*before.columns, *table.columns, *after.columns], schema=schema)


def _to_pandas(table: pa.Table) -> pd.DataFrame:
    order = sorted(table.column_names, key=lambda name: name in ADDED)
    frame: pd.DataFrame = table.select(order).to_pandas()
    frame["shape"] = pd.Series([tuple(shape.tolist()) for shape in frame["shape"]], dtype=object)
    return frame
