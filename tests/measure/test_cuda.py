"""The CUDA instruments, on a simulated card, and on a real one where there is one."""

import weakref
from types import SimpleNamespace

import pytest
import torch

from gradmark.measure.clocks.cuda_events import EventClock
from gradmark.measure.devices import device_for
from gradmark.measure.devices.cuda import Cuda
from gradmark.measure.workload import Workload
from gradmark.model.case import Case
from gradmark.model.records import MemoryUse, Turn
from gradmark.tensors.making import Declared, inputs_from
from gradmark.workers.parent.case_runner import CaseRunner
from gradmark.workers.parent.rounds import run_round
from gradmark.workers.protocol import MAX_GPU_WORKERS
from gradmark.workers.requests import TakeTurn
from support.projects import python

MB = 10**6


class Card:
    """Stands in for torch.cuda. Work is queued, and its time shows only once it is waited for."""

    def __init__(self):
        self.now_ms, self.queue, self.log = 0.0, [], []
        self.held = self.peak = 5 * MB  # the inputs

    def work(self, name, ms):
        self.log.append(name)
        self.queue.append(lambda: setattr(self, "now_ms", self.now_ms + ms))

    def synchronize(self, index):
        self.log.append("wait")
        while self.queue:
            self.queue.pop(0)()

    def Event(self, enable_timing):  # noqa: N802
        event = SimpleNamespace(elapsed_time=lambda later: later.ms - event.ms)
        event.record = lambda: self.queue.append(lambda: setattr(event, "ms", self.now_ms))
        return event

    def allocate(self, size):
        tensor = torch.zeros(1)
        self.held += size
        self.peak = max(self.peak, self.held)
        weakref.finalize(tensor.untyped_storage(), lambda: setattr(self, "held", self.held - size))
        return tensor

    def reset_peak_memory_stats(self, index):
        self.peak = self.held

    def memory_stats(self, index):
        return {"requested_bytes.all.current": self.held, "requested_bytes.all.peak": self.peak}

    def get_allocator_backend(self):
        return "native"


def known_op(allocate, work=lambda name, ms: None):
    """It keeps 2 MB, and peaks at 10 MB: those, its output of 1 MB, and 7 MB in backward."""

    class Known(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            work("forward", 2.0)
            ctx.kept = allocate(2 * MB)
            allocate(3 * MB)
            return allocate(MB)

        @staticmethod
        def backward(ctx, g):
            work("backward", 5.0)
            allocate(7 * MB)
            return

    return Known.apply


def workload_on(device, function, place="cpu"):
    inputs = inputs_from([torch.zeros(1, device=place)], {}, Declared())
    return Workload(function, inputs, 0, device)


@pytest.mark.parametrize("flush", [True, False])
def test_events_time_each_pass_and_leave_the_flush_out(monkeypatch, flush):
    card = Card()
    monkeypatch.setattr(
        EventClock, "_flusher", SimpleNamespace(zero_=lambda: card.work("flush", 9.0))
    )
    workload = workload_on(Cuda(card, None, flush), known_op(card.allocate, card.work))
    card.log.clear()
    turn = workload.take_turn()
    assert ({*turn.forward_ns}, {*turn.backward_ns}) == ({2 * MB}, {5 * MB})
    assert len(turn.host_ns) == len(turn.forward_ns) and min(turn.host_ns) > 0
    iteration = [*(["flush"] if flush else []), "wait", "forward", "backward", "wait"]
    assert card.log == iteration * (len(turn.forward_ns) + 1)


def test_memory_is_counted_above_the_baseline():
    card = Card()
    device = Cuda(card, None, True)
    workload = workload_on(device, known_op(card.allocate))
    card.allocate(99 * MB)  # an earlier peak
    assert device.count_memory(workload.prepare) == MemoryUse(10 * MB, 2 * MB)


def test_a_card_that_is_not_there():
    two_cards = SimpleNamespace(
        is_available=lambda: True, device_count=lambda: 2, init=lambda: None
    )
    assert Cuda(two_cards, 1, True).skip_reason() is None
    assert Cuda(two_cards, 2, True).skip_reason() == "there is no cuda:2: this machine has 2"
    assert "cuda" in device_for("cuda:256").skip_reason()


class Counted(CaseRunner):
    def __init__(self, name, alive, counts):
        super().__init__(Case("op", name, (1,), device="cuda"), False)
        self.alive, self.counts = alive, counts

    def wait_until_idle(self):
        pass

    def close(self):
        self.alive.discard(self)

    def _open(self, round_number):
        self.alive.add(self)
        self.counts.append(len(self.alive))

    def _call(self, request):
        return Turn((MB,), (MB,), (1_950_000,)) if isinstance(request, TakeTurn) else 0.1

    def _reason_to_store(self, reason):
        return reason


def test_live_contexts_are_bounded_and_a_launch_bound_case_shows():
    alive, counts = set(), []
    runners = [Counted(str(number), alive, counts) for number in range(11)]
    for round_number in range(3):
        run_round(runners, round_number)
    assert max(counts) == MAX_GPU_WORKERS and not alive
    for each in (runner.measurement for runner in runners):
        assert (len(each.processes), each.host_s, each.is_host_bound) == (3, 0.00195, True)


def test_the_fork_server_never_starts_cuda():
    done = python(
        """
        import torch
        torch.cuda._lazy_init = torch._C._cuda_getDeviceCount = lambda: print("touched")
        from gradmark.workers.child import fork_server
        from gradmark.workers import protocol
        fork_server._warm_up()
        fork_server._preload(protocol.PRELOADABLE)
        print(torch.cuda.is_initialized())
        """
    )
    assert done.stdout == "False\n"


@pytest.mark.cuda
def test_a_real_card_gives_the_known_memory_and_times_the_kernels():
    device = device_for("cuda")
    op = known_op(lambda size: torch.empty(size // 4, device="cuda"))
    use = device.count_memory(workload_on(device, op, "cuda").prepare)
    assert vars(use) == {"peak_bytes": 10 * MB, "saved_bytes": 2 * MB}
    spinning = workload_on(device, lambda x: torch.cuda._sleep(10**8) or 2 * x, "cuda")
    sample = device.time(spinning.prepare())
    assert sample.forward_ns > 10 * MB > max(sample.backward_ns, sample.host_ns)


@pytest.mark.cuda
def test_a_real_card_survives_bad_cases(project):
    project.write(
        "ops/risky.py",
        """
        import torch
        from gradmark import Op

        op = Op("risky", inputs=lambda shape: (torch.randn(shape),), reference=lambda x: 2 * x)
        op.implementation("hungry")(lambda x: x.new_empty(2**40))
        op.implementation("illegal")(lambda x: x[torch.tensor([10**9], device=x.device)])
        op.implementation("fine")(lambda x: 2 * x)
        """,
    )
    project.write("suites/mine.toml", '[[sweep]]\nop = "risky"\nshape = "9x9"\ndevice = "cuda:0"')
    rows = project.gradmark("run", "--json").by("implementation")
    assert "out of memory" in rows["hungry"]["reason"]
    assert rows["illegal"]["status"] in ("error", "crashed")
    assert rows["fine"]["status"] == "ok" and rows["fine"]["host_s"] > 0
    header = next(project.root.glob("results/*/run.json")).read_text()
    assert all(f'"{name}"' in header for name in ("gpu", "gpu_driver", "cuda", "tf32_matmul", "l2"))


@pytest.mark.parametrize("setting", ["allow_tf32 = True", "fp32_precision = 'tf32'"])
@pytest.mark.thorough
def test_tf32_is_read_whichever_way_it_was_set(setting):
    done = python(
        f"""
        import torch
        from gradmark.measure.devices import device_for
        print(device_for("cuda").backend_flags()["tf32_matmul"])
        torch.backends.cuda.matmul.{setting}
        print(device_for("cuda").backend_flags()["tf32_matmul"])
        """
    )
    assert done.stdout.split() == ["false", "true"], done.stderr
