"""What this machine can resolve: compares identical code, and code with known extra work."""

import itertools
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from gradmark.compare import background_load
from gradmark.compare.pairing import comparator_for, pair
from gradmark.config.settings import Settings
from gradmark.model.case import Case
from gradmark.model.comparisons import CalibrationTrial
from gradmark.model.errors import GradmarkError
from gradmark.model.metrics import TIMES
from gradmark.project.layout import PACKAGE, Project
from gradmark.runner.plan import Plan, prepare
from gradmark.runner.progress import Progress
from gradmark.workers.parent.fork_server_pool import ForkServerPool

CASES = (
    Case("overhead", "chain", (4, 4)),
    Case("elementwise", "chain", (128, 128)),
    Case("matmul", "chain", (96, 96)),
    Case("softmax", "chain", (256, 256)),
)


def calibrate(
    settings: Settings, extras: Sequence[float], trials: int, progress: Progress
) -> list[CalibrationTrial]:
    results: list[CalibrationTrial] = []
    with ForkServerPool(settings.interpreters) as fork_servers, ExitStack() as stack:
        base, *heads = (
            stack.enter_context(_side(settings, fork_servers, extra)) for extra in (0, *extras)
        )
        comparator = comparator_for(base, len(CASES))
        for trial, case in zip(range(trials), itertools.cycle(CASES)):
            for extra, head in zip(extras, heads, strict=True):
                progress(case, len(results))
                start = time.monotonic()
                pairing = pair(base, head, case, comparator, first_round=101 * trial)
                timings = tuple(row for row in pairing.comparisons if row.metric in TIMES)
                if not timings:
                    raise GradmarkError(
                        f"{case} failed: {pairing.new.reason or pairing.old.reason}"
                    )
                results.append(CalibrationTrial(extra, timings, time.monotonic() - start))
    return results


@contextmanager
def bursty_neighbour() -> Iterator[None]:
    """A process that works and rests at random, on the core that workers are pinned to."""
    with subprocess.Popen([sys.executable, "-P", "-m", background_load.__name__]) as process:
        try:
            yield
        finally:
            process.kill()


@contextmanager
def _side(settings: Settings, fork_servers: ForkServerPool, extra: float) -> Iterator[Plan]:
    with tempfile.TemporaryDirectory(prefix="gradmark-") as folder:
        (ops := Path(folder) / "ops").mkdir()
        shutil.copyfile(PACKAGE / "templates/calibration.py", ops / "calibration.py")
        (ops / "extra.txt").write_text(f"{extra:.6f}")
        yield prepare(Project(Path(folder)), settings, fork_servers).with_cases(CASES)
