from dataclasses import replace

import pytest

from gradmark import GradmarkError
from gradmark.config.settings import read_settings
from gradmark.project.layout import Project
from support.records import CASE


def test_thresholds_by_op_and_metric(project):
    text = '[tool.gradmark.thresholds]\npeak = "10%"\nother = 0.2\nact.forward_s = 0.5\n'
    project.write("pyproject.toml", text)
    found = read_settings(Project(project.root)).threshold_for
    assert [found(CASE, name) for name in ("total_s", "peak_bytes", "forward_s")] == [
        0.03,
        0.1,
        0.5,
    ]
    assert [found(replace(CASE, op="other"), name) for name in ("total_s", "grad_error")] == [
        0.2,
        9,
    ]
    project.write("pyproject.toml", text.replace("forward_s", "froward_s"))
    with pytest.raises(GradmarkError, match="did you mean 'forward_s'"):
        read_settings(Project(project.root))
