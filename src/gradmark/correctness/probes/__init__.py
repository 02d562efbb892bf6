"""The gradient probes. Each is a function from a `Subject` to its `Trial`s, and a line here."""

from collections.abc import Callable, Iterable
from pkgutil import resolve_name

from gradmark.correctness.checker.subject import Subject
from gradmark.correctness.checker.trial import Trial

# In the order in which they run.
_LOCATIONS = {
    "reference": "agreement:reference_trials",
    "agreement": "agreement:trials",
    "cotangents": "cotangents:trials",
    "subsets": "subsets:trials",
    "scales": "scales:trials",
    "layouts": "layouts:trials",
    "mutation": "mutation:trials",
    "state": "state:trials",
    "repeats": "repeats:trials",
    "kinks": "kinks:trials",
    "sizes": "sizes:trials",
    "stability": "scales:stability_trials",
    "special_values": "special_values:trials",
    "second_order": "second_order:trials",
    "adjoint": "adjoint:trials",
    "transforms": "transforms:trials",
    "leaks": "leaks:trials",
    "edges": "edges:trials",
    "compile": "transforms:compile_trials",
}
PROBES: dict[str, Callable[[Subject], Iterable[Trial]]] = {
    name: resolve_name(f"{__name__}.{home}") for name, home in _LOCATIONS.items()
}
FIRST = ("reference", "agreement")  # an error in one of these stops the other probes
DEFAULT = tuple(name for name in PROBES if name != "compile")
