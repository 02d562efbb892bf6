"""The store: a folder per run, written once. See docs/reference.md for the format."""

import json
import os
import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from gradmark.loading.rows import SCHEMA, from_row, to_row
from gradmark.vocabulary.errors import GradmarkError
from gradmark.vocabulary.records import Measurement, Run, RunHeader

FORMAT_VERSION = 1
HEADER = "run.json"
JOURNAL = "journal.jsonl"
MEASUREMENTS = "measurements.parquet"


def new_run_id(started: datetime) -> str:
    """Sorts by time, and stays unique when stores from several machines are merged."""
    return f"{started.astimezone(UTC):%Y%m%dT%H%M%S}-{secrets.token_hex(3)}"


class RunWriter:
    """Journals measurements as they come, and seals them into Parquet at the end."""

    def __init__(self, store: Path, header: RunHeader) -> None:
        self.folder = store / header.run_id
        fields = {"format_version": FORMAT_VERSION, **vars(header)}
        text = json.dumps(fields, indent=2, default=datetime.isoformat) + "\n"
        with writing(self.folder.parent):
            self.folder.mkdir(parents=True)
            (self.folder / JOURNAL).touch()
            write_whole(self.folder / HEADER, text.encode())

    def append(self, measurements: Iterable[Measurement]) -> None:
        lines = "".join(json.dumps(to_row(measurement)) + "\n" for measurement in measurements)
        with writing(self.folder.parent), (self.folder / JOURNAL).open("a") as journal:
            journal.write(lines)
            journal.flush()
            os.fsync(journal.fileno())

    def seal(self) -> None:
        with writing(self.folder.parent):
            buffer = pa.BufferOutputStream()
            pq.write_table(_read_journal(self.folder), buffer, compression="zstd")
            write_whole(self.folder / MEASUREMENTS, buffer.getvalue().to_pybytes())
            (self.folder / JOURNAL).unlink()


@dataclass(frozen=True)
class StoredRun:
    folder: Path
    header: RunHeader

    def table(self, columns: Sequence[str] = SCHEMA.names) -> pa.Table:
        """The run's rows. Those of an unfinished run come from its journal."""
        with reading(self.folder):
            if (self.folder / MEASUREMENTS).exists():
                table = pq.ParquetFile(self.folder / MEASUREMENTS).read(columns)
            else:
                table = _read_journal(self.folder)
            return table.select(columns).cast(pa.schema(map(SCHEMA.field, columns)))

    def read(self, samples: bool = True) -> Run:
        rows = self.table([x for x in SCHEMA.names if samples or x != "samples"]).to_pylist()
        with reading(self.folder):
            return Run(self.header, tuple(map(from_row, rows)))


def stored_runs(store: Path, warn: Callable[[str], None]) -> list[StoredRun]:
    """The store's runs, oldest first. One that cannot be read is reported and left out."""
    if not store.is_dir():
        raise GradmarkError(f"there is no store at {store}; `gradmark run` makes one")
    runs: dict[str, StoredRun] = {}
    for path in sorted(store.glob(f"*/{HEADER}")):
        try:
            header = _read_header(path)
        except GradmarkError as error:
            warn(str(error))
        else:
            runs.setdefault(header.run_id, StoredRun(path.parent, header))
    return sorted(runs.values(), key=lambda run: run.header.started)


def _read_header(path: Path) -> RunHeader:
    with reading(path.parent):
        fields = json.loads(path.read_bytes())
        if fields["format_version"] != FORMAT_VERSION:
            raise GradmarkError(
                f"{path.parent} has format version {fields['format_version']}, and this gradmark "
                f"reads version {FORMAT_VERSION}; upgrade gradmark to read it"
            )
        return RunHeader(
            str(fields["run_id"]),
            datetime.fromisoformat(fields["started"]).astimezone(UTC),
            tuple(fields["suites"]),
            fields["commit"],
            fields["dirty"],
            dict(fields["environment"]),
        )


def _read_journal(folder: Path) -> pa.Table:
    # What follows the last newline is a write that was cut short.
    *lines, _ = (folder / JOURNAL).read_bytes().split(b"\n")
    return pa.Table.from_pylist([json.loads(line) for line in lines], SCHEMA)


@contextmanager
def writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise GradmarkError(f"cannot write to {folder}: {error.strerror}") from None


@contextmanager
def reading(folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, KeyError, TypeError, pa.ArrowException) as error:
        cause = f"{type(error).__name__}: {error}"
        raise GradmarkError(f"{folder} is damaged, or is not a run ({cause})") from None


def write_whole(path: Path, content: bytes) -> None:
    partial = path.with_name(f".{path.name}.partial")
    with partial.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)
