"""The terminal: plain text in, whether a person or a CI log is reading."""

import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from rich.cells import cell_len
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Column
from rich.text import Text

Cell = str | tuple[str, str]  # text, or text and its style
LOG_PROGRESS_SECONDS = 15
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def say(*cells: Cell, stderr: bool = False) -> None:
    """Print a line, unwrapped. No text is read as markup, an escape code or a CI command."""
    line = Text.assemble(*((_visible(_text(cell)), _style(cell)) for cell in cells))
    Console(stderr=stderr, soft_wrap=True, highlight=False).print(line)


def warn(message: str) -> None:
    say(("warning: ", "yellow"), message, stderr=True)


def indent(text: str, width: int) -> str:
    return "\n".join(" " * width + line for line in text.splitlines())


def aligned(rows: Sequence[Sequence[Cell]], right: Iterable[int] = ()) -> list[list[Cell]]:
    """Rows padded into columns. Nothing is ever cut to fit."""
    widths = [max(cell_len(_text(cell)) for cell in column) for column in zip(*rows, strict=True)]
    right = set(right)

    def pad(column: int, cell: Cell) -> Cell:
        gap = " " * (widths[column] - cell_len(_text(cell)))
        if column in right:
            return f"  {gap}{_text(cell)}", _style(cell)
        return f"  {_text(cell)}{gap if column + 1 < len(widths) else ''}", _style(cell)

    return [[pad(column, cell) for column, cell in enumerate(row)] for row in rows]


@contextmanager
def progress_bar(total: int) -> Iterator[Callable[[object, float], None]]:
    """A bar on a terminal, and a line now and then in a log. It draws only when it is told."""
    if not sys.stderr.isatty():
        yield _log_progress(total)
        return
    label = Column(no_wrap=True, overflow="ellipsis", ratio=1)
    with Progress(
        BarColumn(20),
        TextColumn("{task.completed:.0f}/{task.total}"),
        TimeRemainingColumn(compact=True),
        TextColumn("left  {task.description}", markup=False, table_column=label),
        console=Console(stderr=True),
        auto_refresh=False,  # a drawing thread would compete with the measurement
        speed_estimate_period=600,
        transient=True,
        expand=True,
    ) as bar:
        task = bar.add_task("", total=total)
        yield lambda subject, done: bar.update(
            task, description=_visible(str(subject)), completed=done, refresh=True
        )


def _log_progress(total: int) -> Callable[[object, float], None]:
    start = last = time.monotonic()

    def report(subject: object, done: float) -> None:
        nonlocal last
        now = time.monotonic()
        if 0 < done < total and now - last >= LOG_PROGRESS_SECONDS:
            last = now
            minutes, seconds = divmod(round((now - start) * (total - done) / done), 60)
            say(f"{int(done)}/{total}, about {minutes}:{seconds:02} left: {subject}", stderr=True)

    return report


def _text(cell: Cell) -> str:
    return cell if isinstance(cell, str) else cell[0]


def _style(cell: Cell) -> str:
    return "" if isinstance(cell, str) else cell[1]


def _visible(text: str) -> str:
    text = _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)
    # GitHub Actions obeys a log line that starts with ::
    return re.sub(r"(?m)^(\s*):(?=:)", r"\1: ", text)
