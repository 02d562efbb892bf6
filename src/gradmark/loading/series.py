"""The store as one series for each machine and case."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from gradmark.loading.store import StoredRun
from gradmark.vocabulary.case import Case
from gradmark.vocabulary.comparisons import METRICS
from gradmark.vocabulary.errors import GradmarkError
from gradmark.vocabulary.records import RunHeader

_IDENTITY = ("op", "implementation", "shape", "dtype", "device", "threads", "params")


@dataclass(frozen=True)
class Series:
    """The runs that held a case, oldest first. What a run did not measure is NaN."""

    case: Case
    machine: str
    runs: Sequence[RunHeader]
    values: Mapping[str, NDArray[np.float64]]  # by metric

    def since(self, run_id: str) -> "Series":
        first = next((i for i, run in enumerate(self.runs) if run.run_id >= run_id), len(self.runs))
        values = {metric: each[first:] for metric, each in self.values.items()}
        return Series(self.case, self.machine, self.runs[first:], values)


def read_series(runs: Sequence[StoredRun], warn: Callable[[str], None]) -> list[Series]:
    tables, headers = [], []
    for run in runs:
        try:
            tables.append(run.table([*_IDENTITY, *METRICS]))
        except GradmarkError as error:
            warn(str(error))
        else:
            headers.append(run.header)
    if not any(tables):
        return []
    table = pa.concat_tables(tables).combine_chunks()
    run_of_row = np.repeat(np.arange(len(tables)), [len(each) for each in tables])
    machines = pa.array([header.machine for header in headers]).take(run_of_row)
    shapes = pc.binary_join(table["shape"].cast(pa.list_(pa.string())), "x")
    parts = [shapes if name == "shape" else table[name].cast(pa.string()) for name in _IDENTITY]
    keys = pc.binary_join_element_wise(machines, *parts, "\0").combine_chunks()
    codes = keys.dictionary_encode().indices.to_numpy()
    groups = np.split(np.argsort(codes, kind="stable"), np.cumsum(np.bincount(codes))[:-1])
    identities = table.select(_IDENTITY).take([rows[0] for rows in groups]).to_pylist()
    columns = {
        metric: table[metric].cast(pa.float64(), safe=False).to_numpy() for metric in METRICS
    }
    return [
        Series(
            Case.from_json(identity),
            headers[run_of_row[rows[0]]].machine,
            [headers[index] for index in run_of_row[rows].tolist()],
            {metric: column[rows] for metric, column in columns.items()},
        )
        for identity, rows in zip(identities, groups, strict=True)
    ]
