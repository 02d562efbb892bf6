"""Small files in other tools' formats."""

import math


def pytest_file(day=1, seconds=1e-3, shapes=([4, 5], [8, 9]), address="0x7f01", **changes):
    def benchmark(name, params, median):
        stats = {"min": median / 2, "median": median, "mean": median * 2, "rounds": 5}
        return {"name": name, "fullname": f"t/test_ü.py::{name}", "params": params, "stats": stats}

    dtype, spec = "UNSERIALIZABLE[torch.float16]", f"UNSERIALIZABLE[<function f at {address}>]"
    return {
        "machine_info": {
            "node": "lab",
            "python_implementation": "CPython",
            "python_version": "3.12.1",
        },
        "commit_info": {"id": f"{day:040x}", "dirty": False},
        "datetime": f"2026-03-{day:02}T10:00:00",
        "version": "5.1.0",
        "benchmarks": [
            *(
                benchmark(
                    f"test_op[shape{i}-dtype0]",
                    {"shape": shape, "dtype": dtype},
                    seconds * shape[0],
                )
                for i, shape in enumerate(shapes)
            ),
            benchmark("test_spec[quick]", {"spec": spec}, 2.2016643907464864e-07),
            benchmark("test_spec[spec1]", {"spec": spec}, 0.5),
            benchmark("test_old[=1+1]", None, 0.25),
        ],
    } | changes


def asv_file(version=2, **changes):
    grid = [["10", "(4, 5)"], ["'a'", "<class 'x' at 0x7f01>"]]
    results = {
        "b.S.time_grid": ([1.0, None, math.nan, 4.0], grid),
        "b.S.time_all_failed": (None, grid[:1]),
        "b.S.peakmem_it": ([2048], []),
        "b.S.track_latency": ([0.125], []),
        "b.S.track_count": ([7], []),
    }
    header = {
        "version": version,
        "commit_hash": "c0ffee" * 6,
        "date": 1_700_000_000_000,
        "params": {"machine": "lab", "cpu": "Z80"},
        "python": "3.12",
        "requirements": {"numpy": "2.1"},
    }
    if version == 1:
        rows = {
            name: {"result": x, "params": params} if params else x[0]
            for name, (x, params) in results.items()
        }
        return header | {"results": rows} | changes
    return (
        header
        | {
            "env_name": "virtualenv-py3.12-numpy2.1-TOKENhunter2",
            "env_vars": {"TOKEN": "hunter2"},
            "result_columns": ["result", "params", "version", "stats_ci_99_a", "samples"],
            "results": {name: [*row, "v", [-math.inf]] for name, row in results.items()},
        }
        | changes
    )


ASV_DEFINITIONS = {
    "version": 2,
    "b.S.time_grid": {"unit": "seconds", "param_names": ["size", "kind"]},
    "b.S.track_latency": {"unit": "seconds"},
    "b.S.track_count": {"unit": "objects"},
}
