"""One true tensor of a large case, kept in a file or in memory, and read a chunk at a time."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from gradmark.correctness.fine.sample import MAX_SORTED, weighty_places
from gradmark.correctness.reference import finite_or_zero
from gradmark.tensors.leaves import as_plain

CHUNK = 2**17  # elements; a chunk's temporaries stay in the cache
_CHUNK_ON_A_CARD = 2**24
_MIN_ROWS = 8  # in a chunk, so that a faulty column shows in it


@dataclass(frozen=True)
class Pick:
    """Some elements, by their places in the flat tensor."""

    places: Tensor
    values: Tensor


@dataclass(frozen=True)
class TrueTensor:
    shape: torch.Size
    dtype: torch.dtype  # as the reference returned it
    size: float  # the largest finite magnitude
    is_finite: bool
    weighty: Pick  # for the slope
    nonzero: Pick  # for the typical error
    stored_as: torch.dtype
    data: Tensor | Path

    @classmethod
    def of(cls, tensor: Tensor, stored_as: torch.dtype, path: Path | None) -> "TrueTensor":
        """It stays in memory if there is no path, or no room on its disk."""
        flat = as_plain(tensor).reshape(-1).double()
        size = max(map(abs, map(float, flat.aminmax()))) if len(flat) else 0.0
        is_finite = math.isfinite(size) and not math.isnan(flat.sum())
        finite = flat if is_finite else finite_or_zero(flat)
        size = size if is_finite else float(finite.abs().max())
        nowhere = torch.zeros(0, dtype=torch.int64, device=flat.device)
        places = (weighty_places(finite, size), _some_nonzero(finite)) if size else (nowhere,) * 2
        weighty, nonzero = (Pick(each.cpu(), finite[each].cpu()) for each in places)
        if not tensor.is_floating_point() or not 1e-30 < (size or 1) < 1e30:
            stored_as = torch.float64
        data = path if path and _write(flat, stored_as, path) else flat.to(stored_as, copy=True)
        return cls(tensor.shape, tensor.dtype, size, is_finite, weighty, nonzero, stored_as, data)

    def chunks(self, device: torch.device) -> Iterator[tuple[slice, torch.Size, Tensor]]:
        """Each in float64 with its place and shape: whole rows, unless those are very long."""
        count, width = self.shape.numel(), self.shape[-1] if self.shape else 1
        length = CHUNK if device.type == "cpu" else _CHUNK_ON_A_CARD
        if has_rows := 0 < width <= length:
            length = width * max(length // width, _MIN_ROWS)
        for start in range(0, count, length):
            stop = min(start + length, count)
            shape = ((stop - start) // width, width) if has_rows else (stop - start,)
            yield slice(start, stop), torch.Size(shape), self._read(start, stop).to(device).double()

    def whole(self, device: torch.device, dtype: torch.dtype) -> Tensor:
        flat = torch.empty(self.shape.numel(), dtype=dtype, device=device)
        for place, _, values in self.chunks(device):
            flat[place] = values
        return flat.view(self.shape)

    def _read(self, start: int, stop: int) -> Tensor:
        if isinstance(self.data, Tensor):
            return self.data[start:stop]
        values = torch.empty(stop - start, dtype=self.stored_as)
        with self.data.open("rb", buffering=0) as file:
            file.seek(start * values.itemsize)
            if file.readinto(values.view(torch.uint8).numpy().data) != values.nbytes:
                raise OSError(f"{self.data} was cut short")
        return values


def _write(flat: Tensor, dtype: torch.dtype, path: Path) -> bool:
    with suppress(OSError), path.open("wb") as file:
        for part in flat.split(4 * CHUNK):
            file.write(part.to("cpu", dtype).contiguous().view(torch.uint8).numpy().data)
        file.flush()
        return True
    path.unlink(missing_ok=True)
    return False


def _some_nonzero(values: Tensor) -> Tensor:
    generator = torch.Generator().manual_seed(0)

    def among(count: int) -> Tensor:
        if count <= MAX_SORTED:
            return torch.arange(count, device=values.device)
        return torch.randint(count, (MAX_SORTED,), generator=generator).to(values.device)

    drawn = among(len(values))
    found = drawn[values[drawn] != 0]
    if 16 * len(found) >= len(drawn):
        return found
    places = values.nonzero().flatten()
    return places[among(len(places))]
