import pytest

from gallery.blind import attention, losses, norms, pooling, routing, sequences  # noqa: F401
from gallery.blind.parts import BLIND
from gallery.scoring import examine
from support.sampling import one_in

# Its reference, torch's own embedding, sums in bfloat16 just as it does.
MISSED = {"token_embedding"}


@pytest.mark.parametrize("name", one_in(13, [*BLIND]))
def test_the_fault_is_found_and_its_twin_is_not_accused(name):
    status, findings = examine(BLIND[name], implementation="good")
    assert status == "ok", findings
    assert (examine(BLIND[name], implementation="bad")[0] == "ok") == (name in MISSED)


@pytest.mark.parametrize(
    ("name", "probe"), [("blocked_attention", "stability"), ("select_rows", "indices")]
)
def test_very_low_scores_and_negative_indices(name, probe):
    statuses = [examine(BLIND[name], 0, [probe], each)[0] for each in ("good", "bad")]
    assert statuses == ["ok", "suspect"]
