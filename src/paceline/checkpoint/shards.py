"""Tensors that are spread over processes, each of which writes and reads only its part."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from paceline.config.errors import PacelineError
from paceline.tensors import sharded
from paceline.tensors.elsewhere import is_elsewhere


def offset_to_write(name: str, tensor: Any) -> tuple[int, ...] | None:
    """Where this process's part begins. None if it is empty."""
    if not sharded.is_sharded(tensor):
        return None if is_elsewhere(tensor) else (0,) * tensor.dim()
    if odd := [each for each in tensor.placements if each.is_partial()]:
        raise PacelineError(f"The state at {name} cannot be saved with the placement {odd[0]!r}.")
    if tensor.device_mesh.get_coordinate() is None or sharded.local(tensor).numel() == 0:
        return None
    return sharded.offset(tensor)


@dataclass(frozen=True)
class Parts:
    """A stored tensor, as blocks that are mapped from files and read only when they are copied."""

    shape: torch.Size
    dtype: torch.dtype
    blocks: Sequence[tuple[Sequence[int], Tensor]]
    """Each with its offset."""

    @property
    def place(self) -> Hashable:
        """Equal for two names of one stored tensor."""
        return self.shape, self.dtype, *(block.data_ptr() for _, block in self.blocks)

    def whole(self) -> Tensor:
        if len(self.blocks) == 1:
            return self.blocks[0][1]
        return self.copy_into(torch.empty(self.shape, dtype=self.dtype, device="cpu"))

    def equals(self, other: "Parts") -> bool:
        return self.place == other.place or (self.dtype == other.dtype and torch.equal(self.whole(), other.whole()))

    def copy_into(self, live: Tensor) -> Tensor:
        """Fill `live`, or this process's part of it."""
        part = sharded.local(live)
        offset = sharded.offset(live) if sharded.is_sharded(live) else (0,) * live.dim()
        for start, block in () if is_elsewhere(live) else self.blocks:
            target = part
            for dim, (wanted, stored) in enumerate(zip(offset, start, strict=True)):
                low, high = max(wanted, stored), min(wanted + part.shape[dim], stored + block.shape[dim])
                if high <= low:
                    break
                target, block = (
                    target.narrow(dim, low - wanted, high - low),
                    block.narrow(dim, low - stored, high - low),
                )
            else:
                target.copy_(block)
        return live


def as_parts(tensor: Tensor) -> Parts:
    """Of a sharded tensor, only this process's part."""
    offset = sharded.offset(tensor) if sharded.is_sharded(tensor) else (0,) * tensor.dim()
    return Parts(tensor.shape, tensor.dtype, [(offset, sharded.local(tensor))])


def read_like(value: Any, like: Any) -> Any:
    """`value` with its tensors read, each spread as the one at its place in `like`, or as `like` itself."""
    if isinstance(value, dict):
        return {key: read_like(item, like.get(key) if isinstance(like, dict) else like) for key, item in value.items()}
    if type(value) in (list, tuple):
        likes = like if isinstance(like, list | tuple) and len(like) == len(value) else [like] * len(value)
        return type(value)(map(read_like, value, likes))
    value = as_parts(value.to_dense()) if isinstance(value, Tensor) else value
    if not isinstance(value, Parts):
        return value
    if sharded.is_sharded(like) and value.shape == like.shape:
        return value.copy_into(torch.empty_like(like, dtype=value.dtype, requires_grad=False))
    return value.whole().clone()
