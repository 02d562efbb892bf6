"""The gradient probes. Each is a function from a `Subject` to its `Trial`s, and a line here."""

from collections.abc import Callable, Iterable

from gradmark.instruments.checking.subject import Subject
from gradmark.instruments.checking.trial import Trial
from gradmark.instruments.probes import (
    adjoint,
    agreement,
    cotangents,
    edges,
    kinks,
    layouts,
    leaks,
    mutation,
    repeats,
    scales,
    second_order,
    sizes,
    special_values,
    state,
    subsets,
    transforms,
)

PROBES: dict[str, Callable[[Subject], Iterable[Trial]]] = {
    "reference": agreement.reference_trials,
    "agreement": agreement.trials,
    "cotangents": cotangents.trials,
    "subsets": subsets.trials,
    "scales": scales.trials,
    "layouts": layouts.trials,
    "mutation": mutation.trials,
    "state": state.trials,
    "repeats": repeats.trials,
    "kinks": kinks.trials,
    "sizes": sizes.trials,
    "stability": scales.stability_trials,
    "special_values": special_values.trials,
    "second_order": second_order.trials,
    "adjoint": adjoint.trials,
    "transforms": transforms.trials,
    "leaks": leaks.trials,
    "edges": edges.trials,
    "compile": transforms.compile_trials,
}
FIRST = ("reference", "agreement")  # an error in one of these ends the examination
DEFAULT = tuple(name for name in PROBES if name != "compile")
