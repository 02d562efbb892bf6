"""The kernels' tests again, with the vectors of other machines: 16 bytes as on Arm, 32 and 64."""

import os
import subprocess
import sys

import pytest

from support.projects import CHECKOUT
from support.sampling import one_in

VECTORISED = "stable_sort or no_sort or textbook or pooling or tiles"
CHOSEN = f"(cpp and not cpp_ and ({VECTORISED})) or keeps_its"


@pytest.mark.parametrize("width", one_in(3, [16, 32, 64]))
@pytest.mark.parametrize("families", one_in(2, ["sorting surrogate", "window piecewise"]))
def test_other_widths_give_the_same_answers(width, families):
    files = [f"tests/ops/test_{name}.py" for name in families.split()]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-k", CHOSEN, *files],
        cwd=CHECKOUT,
        env=os.environ | {"GRADMARK_CXXFLAGS": f"-DGRADMARK_VECTOR_BYTES={width} -Wno-psabi -O1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout
