"""Gives pytest-benchmark's `--benchmark-compare-fail=median:5%` the work of `gradmark calibrate`.

Usage: .venv/bin/python scripts/calibrate_pytest_benchmark.py [RUNS]
"""

import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from gradmark.compare.calibrate import cases_on

CASES = cases_on("cpu")

EXTRAS = (0, 0.05, 0.1)
TEST = f"""
import os, pytest, torch
from gradmark.templates.calibration import chain

@pytest.mark.parametrize(("name", "shape"), {[(case.op, case.shape) for case in CASES]})
def test_chain(benchmark, name, shape):
    torch.set_num_threads(1)
    x, g = torch.randn(shape, requires_grad=True), torch.randn(shape)
    extra = float(os.environ["EXTRA"])
    benchmark(lambda: torch.autograd.grad(chain(name, extra, x), x, g))
"""


def failures(folder: str, extra: float, *options: str) -> int:
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", *options],
        cwd=folder,
        env=os.environ | {"EXTRA": str(extra)},
        capture_output=True,
        text=True,
    )
    if "test_chain" not in done.stdout + done.stderr:
        sys.exit(done.stdout + done.stderr)
    return len(set(re.findall(r"(test_chain\S+).* has failed", done.stdout + done.stderr)))


def main() -> None:
    runs, flagged = int(sys.argv[1]) if sys.argv[1:] else 5, Counter[float]()
    for _ in range(runs):
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "test_chain.py").write_text(TEST)
            failures(folder, 0, "--benchmark-autosave")
            for extra in EXTRAS:
                options = ("--benchmark-compare", "--benchmark-compare-fail=median:5%")
                flagged[extra] += failures(folder, extra, *options)
    for extra in EXTRAS:
        print(f"+{extra:.0%}: flagged {flagged[extra]} of {runs * len(CASES)}")


if __name__ == "__main__":
    main()
