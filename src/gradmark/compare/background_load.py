"""A program that works and rests at random on the measuring core, until its parent has gone."""

import os
import random
import time

from gradmark.system.processes import pin_cpus

BURST_SECONDS = (0.01, 0.3)

if __name__ == "__main__":
    pin_cpus(1)
    parent = os.getppid()
    while os.getppid() == parent:
        end = time.monotonic() + random.uniform(*BURST_SECONDS)
        while time.monotonic() < end:
            pass
        time.sleep(random.uniform(*BURST_SECONDS))
