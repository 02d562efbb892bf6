"""Torch's switches that decide what is timed, and that an op may leave in another position."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch

_guards = ExitStack()  # inference mode has no setter, and lasts as long as its guard


def _set_inference_mode(is_on: bool) -> None:
    _guards.enter_context(torch.inference_mode(is_on))


# Inference mode comes first, since setting it also sets grad mode.
_SWITCHES: dict[str, tuple[Callable[[], bool], Callable[[bool], object]]] = {
    "inference mode": (torch.is_inference_mode_enabled, _set_inference_mode),
    "grad mode": (torch.is_grad_enabled, torch.set_grad_enabled),
    "anomaly detection": (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
    **{
        f"autocast on {device}": (
            partial(torch.is_autocast_enabled, device),
            partial(torch.set_autocast_enabled, device),
        )
        for device in ("cpu", "cuda")
    },
}


@contextmanager
def switches_restored(changes: list[str], culprit: str) -> Iterator[None]:
    """Puts back each switch that the block has changed, and adds a sentence on it to `changes`."""
    before = {name: get() for name, (get, _) in _SWITCHES.items()}
    try:
        yield
    finally:
        for name, (get, put) in _SWITCHES.items():
            if get() != before[name]:
                put(before[name])
                position = "off" if before[name] else "on"
                changes.append(f"{culprit} leaves torch's {name} {position} for the whole program")
