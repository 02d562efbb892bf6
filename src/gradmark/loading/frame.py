"""`gradmark.load`: the store as a pandas DataFrame."""

import os
import warnings
from pathlib import Path

import pandas as pd
import pyarrow as pa

from gradmark.loading.rows import SCHEMA
from gradmark.loading.store import stored_runs
from gradmark.vocabulary.errors import GradmarkError

_RUN_FIELDS = [
    pa.field("run_id", pa.string()),
    pa.field("started", pa.timestamp("us", "UTC")),
    pa.field("commit", pa.string()),
]


def load(results: str | os.PathLike[str] = "results", *, samples: bool = False) -> pd.DataFrame:
    """Every stored measurement, one row per run and case, oldest run first.

    `shape` is a tuple and `params` is JSON text, so that both can be grouped by. What was not
    measured is null. A run that cannot be read is left out, with a warning.

    Args:
        results: The store's folder.
        samples: Add a `samples` column, with the raw timings of each process and turn.
    """
    columns = [name for name in SCHEMA.names if samples or name != "samples"]
    tables = [pa.schema([*_RUN_FIELDS, *map(SCHEMA.field, columns)]).empty_table()]
    problems: list[str] = []
    for run in stored_runs(Path(results), problems.append):
        try:
            table = run.table(columns)
        except GradmarkError as error:
            problems.append(str(error))
            continue
        for position, field in enumerate(_RUN_FIELDS):
            value = pa.scalar(getattr(run.header, field.name), field.type)
            table = table.add_column(position, field, pa.repeat(value, len(table)))
        tables.append(table)
    for problem in problems:
        warnings.warn(problem, stacklevel=2)
    frame: pd.DataFrame = pa.concat_tables(tables).to_pandas()
    frame["shape"] = pd.Series([tuple(shape.tolist()) for shape in frame["shape"]], dtype=object)
    return frame
