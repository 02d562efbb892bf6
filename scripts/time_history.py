"""Times loading, judging and reporting on a made-up store of 1,000 cases a night.

Usage: .venv/bin/python scripts/time_history.py FOLDER [NIGHTS]
"""

import resource
import shutil
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from gradmark.compare.comparator import Comparator
from gradmark.config.settings import Settings
from gradmark.model.alerts import Baseline, Scope
from gradmark.nightly.alerting import AlertUpdater
from gradmark.nightly.evidence import Evidence
from gradmark.report.gather import report_on_store, write_reports
from gradmark.stats.speedups import with_speedups
from gradmark.store.alert_log import AlertLog
from gradmark.store.runs import MEASUREMENTS, stored_runs
from gradmark.store.series import read_series
from support.records import CASE, measurement, write_run


def make_store(store: Path, nights: int) -> None:
    """Every tenth case slows by a fifth, halfway through."""
    night = [
        each
        for op in range(20)
        for size in range(10)
        for each in with_speedups(
            [
                measurement(
                    [1e-5 * 2**size * (1 + way)] * 5,
                    replace(CASE, op=f"op{op}", implementation=f"way{way}", shape=(2**size, 8)),
                    peak_bytes=2**size * 10**4,
                    grad_error=1e-7,
                )
                for way in range(5)
            ]
        )
    ]
    table = pq.read_table(write_run(store, night, nights) / MEASUREMENTS)
    noise, totals = np.random.default_rng(0), table["total_s"].to_numpy()
    for number in range(nights - 1):
        slowed = np.where((np.arange(len(totals)) % 10 == 0) & (number > nights / 2), 1.2, 1)
        column = pa.array(totals * slowed * np.exp(noise.normal(0, 0.015, len(totals))))
        changed = table.set_column(table.schema.get_field_index("total_s"), "total_s", column)
        pq.write_table(changed, write_run(store, [], number) / MEASUREMENTS)


def main() -> None:
    store, nights = Path(sys.argv[1]) / "made-up", int(sys.argv[2]) if sys.argv[2:] else 365
    shutil.rmtree(store, ignore_errors=True)
    make_store(store, nights)
    settings, start = Settings(results=str(store)), time.perf_counter()
    runs, log = stored_runs(store, print), AlertLog(store, print)
    tonight = runs[-1].read()
    series = {each.case: each for each in read_series(runs, print)}
    scopes = [Scope(case.id, each.machine, "") for case, each in series.items()]
    log.set_baseline(Baseline(None, "", ""), scopes, "first")
    evidence = {each.case: Evidence(each, series[each.case]) for each in tonight.measurements}
    AlertUpdater(log, tonight.header, Comparator(settings.threshold_for, 1e-5, 0.1)).update(
        evidence
    )
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
    print(f"judged: {time.perf_counter() - start:.1f} s, {peak:.0f} MB, {len(log.open)} alerts")
    start, path = time.perf_counter(), store / "report.html"
    write_reports(report_on_store(settings, store, "latest", print), [str(path)])
    print(f"reported: {time.perf_counter() - start:.1f} s, {path.stat().st_size / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
