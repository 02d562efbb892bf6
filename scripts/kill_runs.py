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
from support.projects import Project, wait_until


def a_random_moment(project: Project) -> None:
    """Shortly after a random point is done, or after the start."""
    rows = 2 * random.randint(0, killing.POINTS)
    wait_until(
        lambda: killing.journalled(project) >= rows or any(project.root.glob("*/*/*.parquet"))
    )
    time.sleep(random.uniform(0, 0.4 if rows else 5))


def main() -> None:
    survivors = Counter[int]()
    with tempfile.TemporaryDirectory() as folder:
        for trial in range(int(sys.argv[1]) if sys.argv[1:] else 50):
            project = Project(Path(folder).resolve() / str(trial))
            killing.prepare(project)
            killing.interrupt(project, signal.SIGKILL, partial(a_random_moment, project))
            survivors[killing.assert_resumes(project)] += 1
    print("All resumed. Kills, by the measurements already done:", sorted(survivors.items()))


if __name__ == "__main__":
    main()
