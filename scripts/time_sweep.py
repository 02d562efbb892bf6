"""Times `gradmark run` on a sweep of a trivial op, so that all the cost is the engine's.

Usage: .venv/bin/python scripts/time_sweep.py [CASES]
"""

import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

import gradmark

WAYS = 5
OP = f"""
import torch
from gradmark import Op

op = Op("double", inputs=lambda shape: (torch.randn(shape),), reference=lambda x: 2 * x)
for way in range({WAYS}):
    op.implementation(f"way{{way}}")(lambda x: 2 * x)
"""


def peak_megabytes(running: psutil.Popen) -> tuple[float, float]:
    """Of the main process, and of all processes, with the pages that they share counted once."""
    main = whole = 0
    while running.poll() is None:
        with suppress(psutil.Error):
            family = [running, *running.children(recursive=True)]
            main = max(main, running.memory_info().rss)
            whole = max(whole, sum(each.memory_full_info().pss for each in family))
        time.sleep(5)
    return main / 1e6, whole / 1e6


def main() -> None:
    points = (int(sys.argv[1]) if sys.argv[1:] else 2500) // WAYS
    shapes = [[4, 1 + size] for size in range(points)]
    with tempfile.TemporaryDirectory() as folder:
        files = {
            "ops/double.py": OP,
            "suites/big.toml": f'[[sweep]]\nop = "double"\nshape = {shapes}',
        }
        for name, text in files.items():
            Path(folder, name).parent.mkdir()
            Path(folder, name).write_text(text)
        command, start = [sys.executable, "-m", "gradmark", "run"], time.monotonic()
        peaks = peak_megabytes(psutil.Popen(command, cwd=folder, stdout=subprocess.DEVNULL))
        seconds, store = time.monotonic() - start, Path(folder, "results")
        stored = sum(path.stat().st_size for path in store.rglob("*.*"))
        print(gradmark.load(store).status.value_counts().to_dict(), f"in {seconds:.0f} s")
        print(f"main {peaks[0]:.0f} MB, all {peaks[1]:.0f} MB, stored {stored / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
