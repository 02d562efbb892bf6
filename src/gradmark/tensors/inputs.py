"""`Inputs`: an op's arguments as leaves, with all that is needed to call a function on them."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from gradmark.model.declarations import Bounds
from gradmark.model.op import Function
from gradmark.model.shapes import Shape
from gradmark.tensors.copies import SharedMemory, as_writable, copy_with_layout
from gradmark.tensors.leaves import CPU, as_complex, as_real, coarsest, is_floating
from gradmark.tensors.results import Results, flatten_results
from gradmark.tensors.structure import Leaf, Place, Structure, Target


@dataclass(frozen=True)
class OnLeaves:
    """Stands where an op's function would, and takes the leaves in place of the arguments."""

    call: Callable[["Inputs", Sequence[Any]], Results]


Callee = Function | OnLeaves


@dataclass(frozen=True)
class Inputs:
    """Functions only get copies of the leaves, so none can change them for the next."""

    leaves: tuple[Any, ...]  # tensors are on the CPU, and complex ones are viewed as real
    structure: Structure
    differentiated: tuple[int, ...]  # positions among the leaves, as are all positions here
    dtype: torch.dtype  # the case's; a leaf may have another
    device: torch.device = CPU
    shape: Shape | None = None  # what `inputs` was asked for
    seed: int = 0
    autocast: torch.dtype | None = None
    is_inference: bool = False
    writable: frozenset[int] = frozenset()  # those that a function may overwrite
    may_overwrite_cotangents: bool = False
    domain: Mapping[int, Bounds] = field(default_factory=dict)
    shared: tuple[SharedMemory, ...] = ()
    cast_to: torch.dtype | None = None  # what `cast` was last given
    origin: "Inputs | None" = None  # for a reference's inputs: those that they stand for
    oracle_device: torch.device = CPU  # where the reference is tried first

    @property
    def variables(self) -> list[Tensor]:
        return [self.leaves[position] for position in self.differentiated]

    @property
    def coarsest_dtype(self) -> torch.dtype:
        """The least precise that a function is given, or is told to compute in."""
        return coarsest(
            [self.autocast, *(x.dtype for x in self.variables or filter(is_floating, self.leaves))]
        )

    @property
    def cotangent_dtype(self) -> torch.dtype:
        """Values that are exact in it reach every backward unrounded."""
        return coarsest([self.dtype, self.coarsest_dtype])

    @property
    def oracle_devices(self) -> list[torch.device]:
        """A reference may be written for a CPU alone, or for the case's device alone."""
        return list(dict.fromkeys([self.oracle_device, CPU, self.device]))

    @property
    def is_mixed(self) -> bool:
        return len({each.dtype for each in self.variables}) > 1

    @property
    def unchecked(self) -> list[str]:
        return [f"{place} is {kind}" for place, kind in self.structure.unchecked]

    @property
    def tensor_arguments(self) -> list[int]:
        """The positions of the tensors that a caller passes, and no module holds."""
        return [i for i in self.positions_of("plain") if isinstance(self.leaves[i], Tensor)]

    def name_of(self, position: int) -> str:
        return self.structure.leaves[position].name

    def positions_of(self, role: str) -> list[int]:
        return [i for i, leaf in enumerate(self.structure.leaves) if leaf.role == role]

    def sharing_memory_with(self, positions: Collection[int]) -> frozenset[int]:
        """These, and the other views of their buffers."""
        groups = (
            group.views for group in self.shared if not group.views.keys().isdisjoint(positions)
        )
        return frozenset(positions).union(*groups)

    def with_leaves(self, new: Mapping[int, Tensor]) -> "Inputs":
        """Each keeps its dtype. An element that would leave its domain keeps its old value."""
        leaves = list(self.leaves)
        for position, values in new.items():
            old, values = leaves[position], values.to(leaves[position].dtype)
            if position in self.domain:
                low, high = self.domain[position]
                is_allowed = ((values > low) & (values < high)) | (values == old)
                values = values if is_allowed.all() else torch.where(is_allowed, values, old)
            leaves[position] = values
        return replace(self, leaves=tuple(leaves))

    def with_leaf(self, position: int, values: Tensor) -> "Inputs":
        return self.with_leaves({position: values})

    def with_variables(self, variables: Iterable[Tensor]) -> "Inputs":
        return self.with_leaves(dict(zip(self.differentiated, variables, strict=True)))

    def map_variables(self, change: Callable[[Tensor], Tensor]) -> "Inputs":
        return self.with_variables(map(change, self.variables))

    def map_floating(self, change: Callable[[Tensor], Tensor]) -> "Inputs":
        return self.with_leaves({i: change(x) for i, x in enumerate(self.leaves) if is_floating(x)})

    def with_more_variables(self, name: str, variables: Sequence[Tensor]) -> "Inputs":
        """Further leaves, which only an `OnLeaves` function sees."""
        added = (Leaf((Place(-1, name),), is_constant=False),) * len(variables)
        positions = range(len(self.leaves), len(self.leaves) + len(variables))
        return replace(
            self,
            leaves=(*self.leaves, *variables),
            structure=replace(self.structure, leaves=(*self.structure.leaves, *added)),
            differentiated=(*self.differentiated, *positions),
        )

    def parted(self) -> "Inputs":
        """A tensor that is given twice becomes two equal ones, each with its own gradient."""
        leaves, facts, domain = list(self.leaves), list(self.structure.leaves), dict(self.domain)
        added: dict[Place, int] = {}
        for position in {*self.differentiated} & {*self.positions_of("plain")} - self.writable:
            first, *others = facts[position].places
            facts[position] = replace(facts[position], places=(first,))
            for place in others:
                added[place] = len(leaves)
                domain |= {len(leaves): domain[position]} if position in domain else {}
                leaves.append(leaves[position])
                facts.append(replace(facts[position], places=(place,)))
        return replace(
            self,
            leaves=tuple(leaves),
            structure=replace(self.structure, leaves=tuple(facts), parted=added),
            differentiated=(*self.differentiated, *added.values()),
            domain=domain,
        )

    def within_domain(self) -> "Inputs":
        clamped = (
            x.clamp(*self.domain[i])
            if i in self.domain and not _is_within(x, self.domain[i])
            else x
            for i, x in enumerate(self.leaves)
        )
        return replace(self, leaves=tuple(clamped))

    def with_writable(self, positions: Iterable[int]) -> "Inputs":
        return replace(self, writable=self.sharing_memory_with({*self.writable, *positions}))

    def cast(self, dtype: torch.dtype) -> "Inputs":
        """No complex dtype has half-precision parts that kernels take, so those get float32."""
        for_parts = torch.promote_types(dtype, torch.float32)
        leaves = (
            _cast(x, for_parts if leaf.is_complex else dtype) if is_floating(x) else x
            for x, leaf in zip(self.leaves, self.structure.leaves, strict=True)
        )
        return replace(self, leaves=tuple(leaves), dtype=dtype, cast_to=dtype)

    def for_reference(
        self, dtype: torch.dtype | None = torch.float64, device: torch.device = CPU
    ) -> "Inputs":
        """The same values, contiguous. With None, in their own dtypes."""
        dense = tuple(x.contiguous() if is_floating(x) else x for x in self.leaves)
        plain = replace(self, leaves=dense, device=device, origin=self.origin or self)
        return replace(plain.cast(dtype), autocast=None) if dtype else plain

    def fresh(self, kept: Mapping[int, Any] | None = None) -> list[Any]:
        """Copies of the leaves but those `kept`, on the device and ready to be differentiated."""
        copies = dict(kept or {})
        for group in self.shared:
            if copies.keys().isdisjoint(group.views):
                copies |= group.pack(self.leaves, self.device_of(min(group.views)))
        for position, value in enumerate(self.leaves):
            if position not in copies:
                is_tensor = isinstance(value, Tensor)
                copies[position] = (
                    copy_with_layout(value, self.device_of(position)) if is_tensor else value
                )
        for position in () if self.is_inference else self.differentiated:
            copies[position].requires_grad_()
        for position in self.positions_of("parameter"):
            if not isinstance(copy := copies[position], nn.Parameter):
                copies[position] = nn.Parameter(copy, copy.requires_grad)
        return [copies[position] for position in range(len(self.leaves))]

    def device_of(self, position: int) -> torch.device:
        return CPU if self.structure.leaves[position].stays_on_cpu else self.device

    def natural(self, position: int, leaf: Any) -> Any:
        """A leaf as a function gets it: complex if it was, and open to writing if it may be."""
        facts = self.structure.leaves[position]
        if position in self.writable and facts.role == "plain" and isinstance(leaf, Tensor):
            leaf = as_writable(leaf)
        return as_complex(leaf) if facts.is_complex and not leaf.is_complex() else leaf

    def in_layout(self, position: int, layout: Callable[[Tensor], Tensor], leaf: Tensor) -> Tensor:
        """A layout applies to a complex tensor's elements, and not to their two parts."""
        is_complex = self.structure.leaves[position].is_complex
        return as_real(layout(as_complex(leaf))) if is_complex else layout(leaf)

    def casting(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, self.autocast) if self.autocast else nullcontext()

    def apply(self, function: Callee, leaves: Sequence[Any]) -> Results:
        """Call the function on these stand-ins for the leaves."""
        if isinstance(function, OnLeaves):
            return function.call(self, leaves)
        natural = [self.natural(position, leaf) for position, leaf in enumerate(leaves)]
        arguments, keywords = self.structure.build(Target(natural, self.device, self.cast_to))
        with self.casting():
            returned = function(*arguments, **keywords)
        return flatten_results(returned, self.dtype, self.device)


def _is_within(values: Tensor, bounds: Bounds) -> bool:
    return not ((values < bounds[0]) | (values > bounds[1])).any()


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype == dtype else copy_with_layout(tensor, CPU, dtype)
