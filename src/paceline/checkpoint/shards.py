"""Tensors that are spread over processes, each of which writes and reads only its part."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from paceline.config import internals
from paceline.config.errors import PacelineError


def is_sharded(tensor: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # slow to import, and there is no DTensor without it
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: Any) -> Tensor:
    part: Tensor = tensor.detach().to_local() if is_sharded(tensor) else tensor
    return part


def offset_to_write(name: str, tensor: Any) -> tuple[int, ...] | None:
    """Where this process's part begins. None if it is empty, or another process writes the same part."""
    if odd := [each for each in tensor.placements if type(each).__name__ not in ("Shard", "Replicate")]:
        raise PacelineError(f"The state at {name} cannot be saved with the placement {odd[0]!r}.")
    coordinates = tensor.device_mesh.get_coordinate()
    if coordinates is None or local(tensor).numel() == 0:
        return None
    is_copy = any(at and each.is_replicate() for at, each in zip(coordinates, tensor.placements, strict=True))
    return None if is_copy else internals.part_of(tensor)


@dataclass(frozen=True)
class Parts:
    """A stored tensor, as blocks that are mapped from files and read only when they are copied."""

    shape: torch.Size
    dtype: torch.dtype
    blocks: Sequence[tuple[Sequence[int], Tensor]]
    """Each with its offset."""

    def whole(self) -> Tensor:
        if len(self.blocks) == 1:
            return self.blocks[0][1]
        return self._block((0,) * len(self.shape), self.shape)

    def equals(self, other: "Parts") -> bool:
        places = [[block.data_ptr() for _, block in each.blocks] for each in (self, other)]
        return places[0] == places[1] or (self.dtype == other.dtype and torch.equal(self.whole(), other.whole()))

    def shaped_for(self, live: Any) -> Any:
        """The value to load into `live`: this process's part if that is sharded, and else the whole."""
        if not is_sharded(live):
            return self.whole()
        part = self._block(internals.part_of(live), local(live).shape).to(live.device)
        return type(live).from_local(part, live.device_mesh, live.placements, shape=live.shape, stride=live.stride())

    def _block(self, offset: Sequence[int], shape: Sequence[int]) -> Tensor:
        result = torch.zeros(tuple(shape), dtype=self.dtype, device="cpu")
        for start, block in self.blocks:
            target = result
            for dim, (wanted, stored) in enumerate(zip(offset, start, strict=True)):
                low, high = max(wanted, stored), min(wanted + shape[dim], stored + block.shape[dim])
                if high <= low:
                    break
                target, block = (
                    target.narrow(dim, low - wanted, high - low),
                    block.narrow(dim, low - stored, high - low),
                )
            else:
                target.copy_(block)
        return result


def as_parts(tensor: Tensor) -> Parts:
    return Parts(tensor.shape, tensor.dtype, [((0,) * tensor.dim(), tensor)])
