"""Whatever is compared takes turns."""

import math
from collections.abc import Sequence

from gradmark.workers.parent.case_runner import Contender
from gradmark.workers.protocol import MAX_GPU_WORKERS

SECONDS_PER_PROCESS = 0.03
MIN_TURNS = 2
MAX_TURNS = 20


def run_round(contenders: Sequence[Contender], round_number: int) -> None:
    """Give each running contender one more process, and have those processes take turns."""
    running = [contender for contender in contenders if contender.is_running]
    if not running:
        return
    for contender in running:
        contender.settle()
    shift = round_number // 2 % len(running)
    order = (running[shift:] + running[:shift])[:: -1 if round_number % 2 else 1]
    is_on_cpu = running[0].measurement.case.device == "cpu"
    heats = 1 if is_on_cpu else math.ceil(len(order) / MAX_GPU_WORKERS)
    for heat in range(heats):
        _take_turns(order[heat::heats], round_number)


def _take_turns(order: Sequence[Contender], round_number: int) -> None:
    try:
        for contender in order:
            contender.join_round(round_number)
        spent = 0.0
        for turn in range(1, MAX_TURNS + 1):
            # Always in one order: whoever ran twice in a row would find warmer caches.
            spent += sum(contender.take_turn() for contender in order)
            if turn >= MIN_TURNS and spent > SECONDS_PER_PROCESS * len(order):
                break
        for contender in order:
            contender.finish_round()
    finally:
        for contender in order:
            contender.close()
