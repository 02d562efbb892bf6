"""Kills `gradmark run` with SIGKILL at random moments, and checks that `--resume` completes each.

Usage: .venv/bin/python scripts/kill_runs.py [TRIALS]
"""

import random
import signal
import sys
import tempfile
import time
from collections import Counter
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from support import killing
from support.projects import Project


def main() -> None:
    survivors = Counter[int]()
    with tempfile.TemporaryDirectory() as folder:

        def fresh(name: object) -> Project:
            project = Project(Path(folder).resolve() / str(name))
            killing.prepare(project)
            return project

        start = time.monotonic()
        fresh("whole").gradmark("run")
        seconds = time.monotonic() - start
        for trial in range(int(sys.argv[1]) if sys.argv[1:] else 50):
            # Weighted towards the end, since the first half of a run is start-up.
            project, delay = fresh(trial), random.triangular(0, 1.05 * seconds, seconds)
            killing.interrupt(project, signal.SIGKILL, partial(time.sleep, delay))
            survivors[killing.assert_resumes(project)] += 1
    print(
        "All resumed. Kills, by the measurements that were already done:", sorted(survivors.items())
    )


if __name__ == "__main__":
    main()
