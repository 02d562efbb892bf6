"""One forward and one backward: the unit that is timed and whose memory is counted."""

import gc
import resource
import time

import torch
from torch import Tensor

from gradmark.measure.devices.interface import Device
from gradmark.measure.passes import Outputs, Sample
from gradmark.model.op import Function
from gradmark.model.records import Turn
from gradmark.tensors.inputs import Inputs, as_outputs, fresh_cotangents, make_cotangents

TURN_NS = 1_000_000  # short enough that adjacent turns run under the same load
MAX_TURN_SAMPLES = 32
# Even a pinned heap grows in fits for its first few dozen iterations, as aligned blocks fragment
# it. Such an iteration is repeated, until it is plain that the op itself faults pages in.
MAX_PAGE_FAULTS = 8
MAX_REPEATS = 40
MAX_REPEAT_NS = 2_000_000_000


class Workload:
    """Making one makes the function's first call, whose time is kept apart."""

    def __init__(self, function: Function, inputs: Inputs, seed: int, device: Device) -> None:
        self._function = function
        self._arguments = inputs.fresh()
        self._variables = [self._arguments[position] for position in inputs.differentiated]
        self.device = device
        start = self._when_idle()
        outputs = as_outputs(self.forward())
        forward_ns = self._when_idle() - start
        cotangents = fresh_cotangents(make_cotangents(outputs, inputs.dtype, seed), outputs)
        self._ends = [index for index, output in enumerate(outputs) if output.requires_grad]
        self._cotangents = [each for index in self._ends if (each := cotangents[index]) is not None]
        start = self._when_idle()
        self.backward(outputs)
        self.first_call_s = (forward_ns + self._when_idle() - start) / 1e9
        self._iteration_ns = self._repeats_left = self._repeated_ns = 0

    def forward(self) -> Outputs:
        return self._function(*self._arguments)  # type: ignore[no-any-return]

    def backward(self, outputs: Outputs) -> object:
        if not self._ends:
            return None
        ends = outputs if isinstance(outputs, Tensor) else [outputs[index] for index in self._ends]
        return torch.autograd.grad(ends, self._variables, self._cotangents, allow_unused=True)

    def iterate(self) -> None:
        """For another tool's timer."""
        self.backward(self.forward())
        self.device.synchronize()

    def warm_up(self, discard_page_faults: bool) -> None:
        """Grow the heap to its working size, and learn roughly how long an iteration takes."""
        self._repeats_left = MAX_REPEATS if discard_page_faults else 0
        spent = 0
        for _ in range(3):
            self._iteration_ns = self._time_iteration().total_ns
            spent += self._iteration_ns
            if spent > 15 * TURN_NS:
                break

    def take_turn(self) -> Turn:
        gc.collect(0)
        gc.disable()
        try:
            if self._iteration_ns < TURN_NS:
                self._time_iteration()  # refills the caches that the other workers emptied
            deadline = time.perf_counter_ns() + TURN_NS
            samples = [self._time_iteration()]
            while len(samples) < MAX_TURN_SAMPLES and time.perf_counter_ns() < deadline:
                samples.append(self._time_iteration())
        finally:
            gc.enable()
        self._iteration_ns = min(sample.total_ns for sample in samples)
        forward_ns, backward_ns, host_ns = zip(*samples, strict=True)
        return Turn(forward_ns, backward_ns, () if None in host_ns else host_ns)

    def _time_iteration(self) -> Sample:
        while self._repeats_left and self._repeated_ns < MAX_REPEAT_NS:
            faults = _page_faults()
            sample = self.device.time(self)
            if _page_faults() - faults <= MAX_PAGE_FAULTS:
                return sample
            self._repeats_left -= 1
            self._repeated_ns += sample.total_ns
        return self.device.time(self)

    def _when_idle(self) -> int:
        self.device.synchronize()
        return time.perf_counter_ns()


def _page_faults() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt
