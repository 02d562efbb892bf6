"""Whatever is compared takes turns."""

import time
from collections.abc import Sequence

from gradmark.execution.contender import Contender

SECONDS_PER_PROCESS = 0.05
MAX_TURNS = 24


def run_round(contenders: Sequence[Contender], round_number: int) -> None:
    """Give each running contender one more process, and have those processes take turns."""
    running = [contender for contender in contenders if contender.is_running]
    if not running:
        return
    for contender in running:
        contender.interpreters.settle()
    shift = round_number % len(running)
    order = running[shift:] + running[:shift]
    try:
        for contender in order:
            contender.join_round(round_number)
        deadline = time.monotonic() + SECONDS_PER_PROCESS * len(order)
        for _ in range(MAX_TURNS // 2):
            # There and back again, so that a steady drift favours nobody.
            for contender in (*order, *reversed(order)):
                contender.take_turn()
            if time.monotonic() > deadline:
                break
        for contender in order:
            contender.finish_round()
    finally:
        for contender in order:
            contender.close()
