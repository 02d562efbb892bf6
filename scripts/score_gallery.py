"""Scores `gradmark check`, gradcheck and a `.sum().backward()` comparison on the gallery.

Usage: .venv/bin/python scripts/score_gallery.py [SEEDS]
"""

import json
import os
import subprocess
import sys
import warnings
from collections.abc import Callable
from pathlib import Path

import torch

TESTS = Path(__file__).resolve().parents[1] / "tests"
sys.path.insert(0, str(TESTS))

from gallery.correct import CORRECT  # noqa: E402
from gallery.faulty import FAULTY  # noqa: E402
from gallery.parts import Exhibit  # noqa: E402
from gradmark.tensors.inputs import Inputs  # noqa: E402
from gradmark.tensors.making import make_inputs  # noqa: E402


def flagged_by_gradmark(seed: int) -> set[str]:
    def check(*arguments: str) -> set[str]:
        command = [sys.executable, "-m", "gradmark", "check", "--json", "--seed", str(seed)]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        done = subprocess.run([*command, *arguments], env=environment, stdout=subprocess.PIPE)
        return {row["op"] for row in json.loads(done.stdout) if row["status"] != "ok"}

    files = [str(TESTS / "gallery" / name) for name in ("faulty.py", "correct.py")]
    compiled = [f"--op={name}" for name, exhibit in FAULTY.items() if exhibit.needs_compile]
    return check(*files, "--timeout=15") | check(files[0], *compiled, "--probe=compile")


def passes_gradcheck(exhibit: Exhibit, inputs: Inputs) -> bool:
    return torch.autograd.gradcheck(exhibit.function, inputs.fresh())


def passes_sum_backward(exhibit: Exhibit, inputs: Inputs) -> bool:
    def results(function: Callable[..., object]) -> list[torch.Tensor]:
        arguments = inputs.fresh()
        torch.manual_seed(0)
        outputs = inputs.apply(function, arguments).tensors
        torch.stack([each.sum() for each in outputs if each.is_floating_point()]).sum().backward()
        return [*outputs, *(arguments[position].grad for position in inputs.differentiated)]

    torch.testing.assert_close(results(exhibit.function), results(exhibit.op.reference))
    return True


def flagged_by(
    passes: Callable[[Exhibit, Inputs], bool], dtype: torch.dtype, seed: int
) -> set[str]:
    flagged = set()
    for name, exhibit in (FAULTY | CORRECT).items():
        shape = exhibit.op.shapes[0] if exhibit.op.shapes else (5, 8)
        try:
            passes(exhibit, make_inputs(exhibit.op, shape, {}, dtype, seed=seed))
        except Exception:
            flagged.add(name)
    return flagged


def main() -> None:
    warnings.simplefilter("ignore")
    checkers: dict[str, Callable[[int], set[str]]] = {
        "gradmark check": flagged_by_gradmark,
        "gradcheck": lambda seed: flagged_by(passes_gradcheck, torch.float64, seed),
        ".sum().backward()": lambda seed: flagged_by(passes_sum_backward, torch.float32, seed),
    }
    for seed in range(int(sys.argv[1]) if sys.argv[1:] else 1):
        for name, checker in checkers.items():
            flagged = checker(seed)
            found, accused = flagged & FAULTY.keys(), flagged & CORRECT.keys()
            print(
                f"seed {seed}: {name}: found {len(found)} of {len(FAULTY)}, "
                f"accused {len(accused)} of {len(CORRECT)}",
                *(sorted(accused | (FAULTY.keys() - found)) if name == "gradmark check" else ()),
                flush=True,
            )


if __name__ == "__main__":
    main()
