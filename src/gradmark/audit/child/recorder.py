"""Counts the calls of hand-written functions, and keeps one for each signature."""

import itertools
import statistics
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from gradmark.audit.child.calls import Arguments, RandomState, RecordedCall, copy_of
from gradmark.audit.child.targets import Target, location_of
from gradmark.audit.child.variants import Variants
from gradmark.audit.protocol import MAX_SIGNATURES, Launch, Recording, SeenFunction, SeenSignature
from gradmark.tensors.calls import graph_nodes
from gradmark.tensors.results import tensors_in
from gradmark.tensors.seeding import random_state

_TOO_LARGE = "too large for --max-recorded"
_TOO_MANY = f"beyond its first {MAX_SIGNATURES} signatures"
_NO_GRADIENT = "the script never needs its gradient"
_IN_CPP = "its backward is a C++ node, whose calls cannot be recorded; register it as an op"


@dataclass
class _Signature:
    kind: str
    forward_calls: int = 0  # outside backward, where checkpointing repeats them
    backward_calls: int = 0
    kept: RecordedCall | None = None
    kept_bytes: int = 0
    is_differentiated_twice: bool = False
    left_out: str | None = None  # why none is kept

    @property
    def calls(self) -> int:
        return max(self.forward_calls, self.backward_calls)


@dataclass
class _Function:
    name: str
    location: str
    signatures: dict[str, _Signature] = field(default_factory=dict)
    variants: Variants = field(default_factory=Variants)


class Recorder:
    def __init__(
        self, launch: Launch, report: Callable[[Recording], None], stop: Callable[[], None]
    ) -> None:
        self._launch, self._report, self._stop = launch, report, stop
        self.is_on = True
        self.when_off: list[Callable[[], None]] = []
        self.uses_compile = False
        self._functions: dict[Target, _Function] = {}
        self._variants: dict[Target, str] = {}
        self._cpp_nodes: Counter[str] = Counter()
        self._free_bytes = launch.max_recorded_bytes
        self._lock = threading.RLock()  # a card's backward has a thread of its own
        self._open_forwards = self._open_passes = 0
        self._own_s = 0.0  # spent on recording
        self._first_call_s: float | None = None
        self._step_ends_s: list[float] = []

    def switch_off(self) -> None:
        self.is_on = False
        while self.when_off:
            self.when_off.pop()()

    def call_at(self, name: str, signature: str) -> RecordedCall | None:
        function = next((x for x in self._functions.values() if x.name == name), None)
        found = function.signatures.get(signature) if function else None
        return found.kept if found else None

    def record(
        self,
        target: Target,
        run: Callable[[], Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> Any:
        needs_gradient = torch.is_grad_enabled() and torch._C._any_requires_grad(*args)
        with self._unseen():
            after = self._before_forward(target, needs_gradient, args, kwargs)
        self._open_forwards += 1
        try:
            returned = run()
        finally:
            self._open_forwards -= 1
        if after:
            with self._unseen():
                after(returned)
        return returned

    def backward_pass(self, run: Callable[[], Any], outputs: Any, creates_graph: bool) -> Any:
        """One that is part of another, of a forward, or of a gradient penalty ends no step."""
        is_functional = torch._C._are_functorch_transforms_active()
        is_step = not self._open_passes and not self._open_forwards and not _is_tracing()
        is_step &= is_functional or not creates_graph
        if is_step:
            with self._unseen():
                self._cpp_nodes.update(_cpp_nodes(outputs))
        self._open_passes += 1
        try:
            gradients = run()
        finally:
            self._open_passes -= 1
        if is_step:
            self._end_step()
        return gradients

    def summary(self) -> Recording:
        ends = self._step_ends_s
        # The first step also warms up, and is used only if there is no other.
        times = [self._first_call_s or 0, *ends] if len(ends) == 1 else ends
        lengths = [end - start for start, end in itertools.pairwise(times)]
        in_cpp = (SeenFunction(name, "", n, (), (_IN_CPP,)) for name, n in self._cpp_nodes.items())
        return Recording(
            (*map(_summary_of, {x.name: x for x in self._functions.values()}.values()), *in_cpp),
            len(ends),
            statistics.mean(lengths) if lengths and self._first_call_s else None,
            self.uses_compile,
        )

    def _now_s(self) -> float:
        return time.perf_counter() - self._own_s

    @contextmanager
    def _unseen(self) -> Iterator[None]:
        """By autograd, the step's clock, and modes such as selective checkpointing's."""
        with self._lock:
            start = time.perf_counter()
            with torch.no_grad(), _disable_current_modes(), torch._C.DisableTorchFunction():
                yield
            self._own_s += time.perf_counter() - start

    def _end_step(self) -> None:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        self._step_ends_s.append(self._now_s())
        if len(self._step_ends_s) == self._launch.steps:
            self._stop()
        with self._unseen():
            self._report(self.summary())

    def _function_of(self, target: Target) -> _Function:
        if target not in self._functions:
            name, location = target.name, location_of(target)
            self._first_call_s = self._first_call_s or self._now_s()
            # A factory makes a new class in each call, perhaps with another closure.
            namesakes = (x for x in self._functions.values() if x.name == name)
            function = self._functions[target] = next(namesakes, _Function(name, location))
            # Once for a class, since what it closes over may be a counter.
            self._variants[target] = function.variants.label_of(target)
            self._report(self.summary())
        return self._functions[target]

    def _before_forward(
        self, target: Target, needs_gradient: bool, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Callable[[Any], None] | None:
        """Returns what is to be done with the call's results."""
        is_part_of_another = self._open_forwards or self._open_passes
        if (is_part_of_another and not needs_gradient) or _is_tracing(args):
            return None
        signatures = self._function_of(target).signatures
        try:
            if torch._C._are_functorch_transforms_active():
                raise TypeError("it is called under a transform of torch.func")
            if not needs_gradient:
                return None
            arguments = Arguments(target, args, kwargs)
            text = arguments.signature() + self._variants[target]
            signature = signatures.setdefault(text, _Signature(arguments.signature(False)))
            is_full = sum(x.kept is not None for x in signatures.values()) >= MAX_SIGNATURES
            call = self._keep(target, arguments, signature, is_full)
        except Exception as error:
            cause = str(error).partition("\n")[0]
            signatures.setdefault("", _Signature("", left_out=cause)).forward_calls += 1
            return None
        signature.forward_calls += not self._open_passes
        versions = {i: x._version for i, x in arguments.tensors.items() if not x.is_inference()}
        draws = random_state() if call else None

        def after_forward(returned: Any) -> None:
            if call:
                written = (i for i, was in versions.items() if arguments.tensors[i]._version != was)
                call.inputs = call.inputs.with_writable(written)
                call.random_state = None if random_state() == draws else call.random_state
            self._watch_backward(signature, call, [x for x, _ in tensors_in(returned)])

        return after_forward

    def _keep(
        self, target: Target, arguments: Arguments, signature: _Signature, is_full: bool
    ) -> RecordedCall | None:
        """The first call, or a later step's if the first had no cotangent to speak of."""
        step, old = len(self._step_ends_s), signature.kept
        if old and (old.step == step or old.has_cotangents):
            return None
        if not old and (is_full or arguments.bytes > self._free_bytes):
            signature.left_out = _TOO_MANY if is_full else _TOO_LARGE
            return None
        state = RandomState(arguments.device)
        signature.kept = RecordedCall(
            target, arguments.copy(), step, torch.get_num_threads(), state
        )
        self._free_bytes += signature.kept_bytes - arguments.bytes
        signature.kept_bytes, signature.left_out = arguments.bytes, None
        return signature.kept

    def _watch_backward(
        self, signature: _Signature, call: RecordedCall | None, outputs: Sequence[Tensor]
    ) -> None:
        node = next((x.grad_fn for x in outputs if x.grad_fn), None)
        if node is None:
            return
        slots = [x.output_nr if x.grad_fn is node else None for x in outputs]
        # After a write to a view, the node is that of the whole tensor, and so is its cotangent.
        is_its_own = isinstance(node, torch.autograd.function.BackwardCFunction)

        def before_backward(given: Sequence[Tensor | None]) -> None:
            signature.is_differentiated_twice |= torch.is_grad_enabled()
            with self._unseen():
                signature.backward_calls += 1
                if call and is_its_own and call.cotangents is None:
                    cotangents = [None if slot is None else given[slot] for slot in slots]
                    pairs = enumerate(zip(slots, cotangents, strict=True))
                    call.unused = frozenset(i for i, (n, g) in pairs if n is not None and g is None)
                    self._keep_cotangents(signature, call, cotangents)

        node.register_prehook(before_backward)

    def _keep_cotangents(
        self, signature: _Signature, call: RecordedCall, cotangents: Sequence[Tensor | None]
    ) -> None:
        given = [each for each in cotangents if each is not None]
        size = sum(each.numel() * each.element_size() for each in given)
        if size <= self._free_bytes and all(type(each) is Tensor for each in given):
            call.cotangents = tuple(None if each is None else copy_of(each) for each in cotangents)
            self._free_bytes -= size
            signature.kept_bytes += size


def _summary_of(function: _Function) -> SeenFunction:
    kept, reasons = [], dict[str, list[str]]()
    for text, each in function.signatures.items():
        if each.kept:
            tensors = (x for x in each.kept.inputs.leaves if isinstance(x, Tensor))
            kept.append(
                SeenSignature(
                    text,
                    each.calls,
                    sum(map(Tensor.numel, tensors)),
                    each.kind,
                    each.is_differentiated_twice,
                )
            )
        elif each.left_out:
            reasons.setdefault(each.left_out, []).append(text)
    left_out = [
        f"{reason}: {first}{f' and {len(more)} more' if more else ''}".removesuffix(": ")
        for reason, (first, *more) in reasons.items()
    ]
    calls = sum(each.calls for each in function.signatures.values())
    seen = SeenFunction(function.name, function.location, calls, tuple(kept), tuple(left_out))
    return seen if function.signatures else replace(seen, left_out=(_NO_GRADIENT,))


def _is_tracing(args: Sequence[Any] = ()) -> bool:
    """Export and shape inference call functions on tensors that have no values."""
    tensors = (each for each in args if isinstance(each, Tensor))
    is_empty = any(x.is_meta or isinstance(x, torch._subclasses.FakeTensor) for x in tensors)
    return is_empty or torch.compiler.is_compiling()


def _cpp_nodes(outputs: Sequence[Any]) -> list[str]:
    """The functions of extensions that have their backward in C++."""
    nodes = graph_nodes(x for x in outputs if isinstance(x, Tensor))
    names = (node.name().partition("CppNode<")[2].removesuffix(">") for node in nodes)
    return [name for name in names if name and not name.startswith(("torch::", "c10d::", "at::"))]
