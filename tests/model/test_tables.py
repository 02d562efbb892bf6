"""The tables of metrics and axes, and the ids that must outlast additions to them."""

import dataclasses
import json
import shutil

import pytest

from gradmark import GradmarkError
from gradmark.model.axes import AXES, NEWEST_FORMAT
from gradmark.model.case import FIELDS, Case, Params
from gradmark.model.errors import NewerFormatError
from gradmark.model.metrics import ERRORS, JUDGED, METRICS, SIZES, TIMES
from gradmark.model.records import ProcessSamples, Turn
from gradmark.store.alert_log import AlertLog
from gradmark.store.rows import from_row, to_row
from support.records import CASE, measurement
from support.surface import FIXTURES


def test_a_case_has_a_field_for_each_axis_with_the_same_default():
    defaults = {each.name: each.default for each in dataclasses.fields(Case) if each.compare}
    assert defaults.keys() == {*FIELDS}
    assert all(axis.default in (None, defaults[axis.name]) for axis in AXES)
    assert all(axis.store_format <= NEWEST_FORMAT for axis in AXES)


@pytest.mark.parametrize("axis", AXES, ids=lambda axis: axis.name)
def test_an_axis_reads_what_it_writes(axis):
    assert axis.parse(axis.text(CASE.value(axis))) == CASE.value(axis)


@pytest.mark.parametrize(
    ("case", "released_id"),
    [
        (Case("rmsnorm", "cpp", (512, 1024)), "2e5cc7749b"),
        (Case("ü", "b", (), "bfloat16", "cuda:1", 4, Params({"k": [1.0, "é"]})), "b9b9fba92a"),
    ],
)
def test_a_cases_id_is_the_released_one(case, released_id):
    assert case.id == Case.from_json(case.columns()).id == released_id


def test_a_field_that_is_not_known_is_refused_and_never_dropped(tmp_path):
    with pytest.raises(NewerFormatError, match="unknown field 'layout'; upgrade gradmark"):
        Case.from_json(CASE.to_json() | {"layout": "nhwc"})
    path = shutil.copy(FIXTURES / "store-v1/alerts.jsonl", tmp_path / "alerts.jsonl")
    opened = json.loads(path.read_text().splitlines()[1])
    path.write_text(json.dumps(opened | {"ticket": 12}))
    assert list(AlertLog(tmp_path, pytest.fail).open) == [opened["id"]]
    path.write_text(json.dumps(opened | {"layout": "nhwc", "version": NEWEST_FORMAT + 1}))
    with pytest.raises(GradmarkError, match="line 1: it is from a newer gradmark"):
        AlertLog(tmp_path, pytest.fail)


def test_each_judged_metric_has_one_way_of_being_compared():
    assert sorted(JUDGED) == sorted([*TIMES, *SIZES, *ERRORS])


def test_each_metric_is_stored_and_read_back():
    stored = [each.name for each in dataclasses.fields(measurement()) if each.name in METRICS]
    given = measurement(**{name: 7 + number for number, name in enumerate(stored)})
    turn = Turn((10,), (20,), (25,), (15,))
    given = dataclasses.replace(given, processes=(ProcessSamples((turn,), 0.5),))
    back = from_row(to_row(given, {}))
    values = [given.value(name) for name in METRICS]
    assert None not in values and [back.value(name) for name in METRICS] == values
