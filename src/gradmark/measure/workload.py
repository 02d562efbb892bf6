"""One forward and one backward: the unit that is timed and whose memory is counted."""

import gc
import resource
import time
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from gradmark.measure.devices.interface import Device
from gradmark.measure.iteration import Iteration, cotangents_like
from gradmark.measure.passes import Sample
from gradmark.model.op import Function
from gradmark.model.records import Turn
from gradmark.tensors.calls import changed_leaves
from gradmark.tensors.copies import is_about_writing_to_a_leaf
from gradmark.tensors.inputs import Inputs
from gradmark.tensors.leaves import have_equal_values
from gradmark.tensors.results import flatten_results, tensors_in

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
        self._function, self.device = function, device
        self._declared = inputs.writable
        self._modules: dict[int, nn.Module] = {}
        self._iteration_ns = self._repeats_left = self._repeated_ns = 0
        with torch.set_grad_enabled(not inputs.is_inference):
            try:
                self._first_call(inputs, seed)
            except RuntimeError as error:
                if not is_about_writing_to_a_leaf(error):
                    raise
                self._modules.clear()
                self._first_call(inputs.with_writable(inputs.differentiated), seed)

    @property
    def needs_fresh_data(self) -> bool:
        return bool(self._stale) or self._cotangents is not None

    def grad_mode(self) -> AbstractContextManager[Any]:
        """Iterations run within this."""
        return torch.set_grad_enabled(not self._inputs.is_inference)

    def prepare(self) -> Iteration:
        """The next iteration, with new copies of whatever the function overwrites."""
        if not self.needs_fresh_data:
            return self._first
        kept = {i: leaf for i, leaf in enumerate(self._first.leaves) if i not in self._stale}
        iteration = Iteration(self._function, self._inputs, self._inputs.fresh(kept), self._modules)
        iteration.getters = self._first.getters
        iteration.cotangents = [x.clone() for x in self._cotangents or ()] or self._first.cotangents
        return iteration

    def iterate(self, iteration: Iteration) -> None:
        """For another tool's timer."""
        iteration.backward(iteration.forward())
        self.device.synchronize()

    def _first_call(self, inputs: Inputs, seed: int) -> None:
        """It also shows what the function overwrites, whether that was declared or not."""
        leaves = inputs.fresh()
        self._first = first = Iteration(self._function, inputs, leaves, self._modules)
        versions = {i: leaves[i]._version for i in inputs.writable if isinstance(leaves[i], Tensor)}
        start = self._when_idle()
        returned = first.forward()
        forward_ns = self._when_idle() - start
        flatten_results(returned, inputs.dtype, inputs.device)  # raises if it holds no tensor
        ends = [(output, get) for output, get in tensors_in(returned) if output.requires_grad]
        cotangents = cotangents_like([output for output, _ in ends], inputs.dtype, seed)
        first.getters = [] if inputs.is_inference else [get for _, get in ends]
        first.cotangents = [each.clone() for each in cotangents]
        start = self._when_idle()
        first.backward(returned)
        self.first_call_s = (forward_ns + self._when_idle() - start) / 1e9

        written = {i for i, version in versions.items() if leaves[i]._version != version}
        changed = changed_leaves(inputs, leaves)
        # A module's own tensors move on from call to call, as they do in training.
        stale = {*self._declared, *written, *changed}.intersection(inputs.positions_of("plain"))
        self._stale = inputs.sharing_memory_with(stale)
        self._inputs = replace(inputs, writable=inputs.writable & self._stale)
        pairs = zip(cotangents, first.cotangents, strict=True)
        is_overwritten = not all(have_equal_values(a.to_dense(), b.to_dense()) for a, b in pairs)
        self._cotangents = cotangents if inputs.may_overwrite_cotangents or is_overwritten else None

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
        while True:
            with self.grad_mode():
                iteration, faults = self.prepare(), _page_faults()
                sample = self.device.time(iteration)
            may_repeat = self._repeats_left and self._repeated_ns < MAX_REPEAT_NS
            if not may_repeat or _page_faults() - faults <= MAX_PAGE_FAULTS:
                return sample._replace(backward_ns=0) if self._inputs.is_inference else sample
            self._repeats_left -= 1
            self._repeated_ns += sample.total_ns

    def _when_idle(self) -> int:
        self.device.synchronize()
        return time.perf_counter_ns()


def _page_faults() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt
