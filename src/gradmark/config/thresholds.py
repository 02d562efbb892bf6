"""How large a change must be to matter, by op and by metric."""

from collections.abc import Mapping

from gradmark.model.errors import unknown
from gradmark.model.metrics import ERRORS, JUDGED, METRICS

TENFOLD = 9.0
Overrides = Mapping[str, float | Mapping[str, float]]
_SHORT_NAMES = {METRICS[name].short_name or name: name for name in JUDGED}


def parse_share(given: object) -> float:
    """0.05 or "5%"."""
    try:
        is_percent = isinstance(given, str) and given.strip().endswith("%")
        share = float(str(given).strip().removesuffix("%")) / (100 if is_percent else 1)
    except ValueError:
        share = 0
    if not 0 < share < 1e6:
        raise ValueError(f'expected a share above 0, such as 0.05 or "5%", not {given!r:.60}')
    return share


def parse_sweep_share(given: object) -> float:
    """A bare 10 is far likelier to mean 10% than 1,000%."""
    share = parse_share(given)
    if share > 1 and "%" not in str(given):
        raise ValueError(f'{given} is ambiguous: write "{share:g}%" or "{100 * share:g}%"')
    return share


def parse_overrides(given: object) -> Overrides:
    """Keys are ops or metrics. An op's value may be a table of metrics."""
    if not isinstance(given, Mapping):
        raise ValueError(f"expected a table of ops and metrics, not {given!r:.60}")
    return {
        _SHORT_NAMES.get(key) or key: {
            _metric(name): parse_share(each) for name, each in value.items()
        }
        if isinstance(value, Mapping)
        else parse_share(value)
        for key, value in given.items()
    }


def threshold_for(op: str, metric: str, overrides: Overrides, default: float) -> float:
    """The most specific threshold. One that names no metric does not apply to errors."""
    of_op, of_metric = overrides.get(op), overrides.get(metric)
    if isinstance(of_op, Mapping) and metric in of_op:
        return of_op[metric]
    if isinstance(of_op, float) and metric not in ERRORS:
        return of_op
    if isinstance(of_metric, float):
        return of_metric
    return TENFOLD if metric in ERRORS else default


def _metric(name: str) -> str:
    if _SHORT_NAMES.get(name, name) not in JUDGED:
        raise ValueError(unknown("metric", name, JUDGED))
    return _SHORT_NAMES.get(name, name)
