"""A measurement as a row of the store, and back."""

import functools
import json
import math
from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from gradmark.model.case import Case
from gradmark.model.records import (
    PHASES,
    Environment,
    Interval,
    Measurement,
    ProcessSamples,
    Status,
    Turn,
)

Row = Mapping[str, Any]

_TURN = pa.struct({"forward_ns": pa.list_(pa.int64()), "backward_ns": pa.list_(pa.int64())})
_PROCESS = pa.struct({"first_call_s": pa.float64(), "turns": pa.list_(_TURN)})
SCHEMA = pa.schema(
    {
        "op": pa.string(),
        "implementation": pa.string(),
        "shape": pa.list_(pa.int64()),
        "dtype": pa.string(),
        "device": pa.string(),
        "threads": pa.int64(),
        "params": pa.string(),
        "status": pa.string(),
        "reason": pa.string(),
        "forward_s": pa.float64(),
        "backward_s": pa.float64(),
        "total_s": pa.float64(),
        "first_call_s": pa.float64(),
        "peak_bytes": pa.int64(),
        "saved_bytes": pa.int64(),
        "value_error": pa.float64(),
        "grad_error": pa.float64(),
        "setup_s": pa.float64(),
        "third_party": pa.bool_(),
        "baseline": pa.string(),
        "speedup": pa.float64(),
        "speedup_low": pa.float64(),
        "speedup_high": pa.float64(),
        "host_s": pa.float64(),
        "environment": pa.string(),  # JSON; null for the run's own
        "samples": pa.list_(_PROCESS),
    }
)
IDENTITY = ("op", "implementation", "shape", "dtype", "device", "threads", "params")
SUMMARY = [name for name in SCHEMA.names if name not in ("environment", "samples")]
_PLAIN_FIELDS = (
    "reason",
    "third_party",
    "setup_s",
    "peak_bytes",
    "saved_bytes",
    "value_error",
    "grad_error",
    "baseline",
    "host_s",
)


def to_summary(measurement: Measurement) -> Row:
    speedup = measurement.speedup
    bounds = speedup if speedup and speedup.high < math.inf else None
    return {
        **measurement.case.to_json(),
        "params": measurement.case.params.text,
        "status": measurement.status.value,
        **{name: getattr(measurement, name) for name in _PLAIN_FIELDS},
        **{f"{phase}_s": measurement.median_s(phase) for phase in PHASES},
        "first_call_s": measurement.first_call_s,
        "speedup": speedup and speedup.ratio,
        "speedup_low": bounds and bounds.low,
        "speedup_high": bounds and bounds.high,
    }


def to_row(measurement: Measurement, usual: Environment) -> Row:
    """`usual` is the run's environment, which rows do not repeat."""
    own = measurement.environment
    return {
        **to_summary(measurement),
        "environment": None if own in (None, usual) else json.dumps(own),
        "samples": list(map(_samples, measurement.processes)),
    }


def from_row(row: Row) -> Measurement:
    bounds = row["speedup_low"] or 0.0, row["speedup_high"] or math.inf
    speedup = row["speedup"] and Interval(row["speedup"], *bounds)
    processes = tuple(map(_process, row.get("samples") or ()))
    return Measurement(
        Case.from_json(row),
        Status(row["status"]),
        processes=processes,
        speedup=speedup,
        reported_s=None if processes else row["total_s"],
        environment=parse_environment(row["environment"]) if row["environment"] else None,
        **{name: row[name] for name in _PLAIN_FIELDS},
    )


@functools.lru_cache(1024)
def parse_environment(text: str) -> Environment:
    return {str(name): str(value) for name, value in dict(json.loads(text)).items()}


def _samples(process: ProcessSamples) -> Row:
    turns = [{"forward_ns": x.forward_ns, "backward_ns": x.backward_ns} for x in process.turns]
    return {"first_call_s": process.first_call_s, "turns": turns}


def _process(row: Row) -> ProcessSamples:
    turns = (Turn(tuple(turn["forward_ns"]), tuple(turn["backward_ns"])) for turn in row["turns"])
    return ProcessSamples(tuple(turns), row["first_call_s"])
