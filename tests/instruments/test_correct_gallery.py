import pytest

from gallery.correct import CORRECT
from gallery.scoring import examine
from support.sampling import one_in


@pytest.mark.parametrize("name", one_in(5, CORRECT))
def test_a_correct_op_is_not_accused(name):
    _, findings = examine(CORRECT[name].op)
    assert [finding.message for finding in findings if finding.severity != "note"] == []
