"""Tensors that are spread over processes, as torch's `DTensor`."""

import math
import sys
from collections.abc import Hashable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from paceline.config import internals
from paceline.config.errors import PacelineError
from paceline.tensors.elsewhere import is_elsewhere


def is_sharded(tensor: Any) -> bool:
    if type(tensor) is Tensor:
        return False
    module = sys.modules.get("torch.distributed.tensor")  # slow to import, and there is no DTensor without it
    return module is not None and isinstance(tensor, module.DTensor)


def is_split(tensor: Any) -> bool:
    """Whether this process lacks some of its values, or all."""
    return is_sharded(tensor) or is_elsewhere(tensor)


def require_whole(value: Any) -> None:
    if is_sharded(value):
        raise PacelineError("This value is spread over the processes. Call its full_tensor() on all of them first.")


def local(tensor: Any) -> Tensor:
    """This process's part, outside autograd. Of any other tensor, the tensor itself."""
    return internals.local_part(tensor).detach() if is_sharded(tensor) else tensor


def identity(tensor: Any) -> Hashable:
    """Equal for tied tensors on every process alike, also on one whose part is empty."""
    part = tensor.like if is_elsewhere(tensor) else local(tensor)
    return internals.storage_identity(part), part.storage_offset(), tensor.shape, tensor.dtype


def offset(tensor: Any) -> tuple[int, ...]:
    """Where in the whole tensor this process's part begins."""
    starts, lengths = [0] * tensor.dim(), list(tensor.shape)
    cuts = list(zip(tensor.placements, tensor.device_mesh.shape, tensor.device_mesh.get_coordinate(), strict=True))
    # FSDP marks as strided a cut that it makes within the parts of a later one.
    for placement, parts, at in sorted(cuts, key=lambda cut: hasattr(cut[0], "split_factor")):
        if placement.is_partial():
            raise PacelineError(f"A tensor with the placement {placement!r} has no place in the whole.")
        if not placement.is_replicate():
            step = -(-lengths[placement.dim] // parts)
            starts[placement.dim] += min(step * at, lengths[placement.dim])
            lengths[placement.dim] = max(min(step, lengths[placement.dim] - step * at), 0)
    return tuple(starts)


def part_of(whole: Tensor, live: Any) -> Tensor:
    """What this process would have of `whole`, were it spread as `live` is."""
    return whole[tuple(slice(at, at + length) for at, length in zip(offset(live), local(live).shape, strict=True))]


def part_count(tensor: Any) -> int:
    """Into how many different parts it is cut."""
    if not is_sharded(tensor):
        return 1
    cuts = zip(tensor.placements, tensor.device_mesh.shape, strict=True)
    return math.prod(parts for placement, parts in cuts if not placement.is_replicate())


def spread_like(live: Any, part: Tensor) -> Tensor:
    """A new tensor that is spread as `live` is, and of which this process has a copy of `part`."""
    result = torch.empty_like(live, dtype=part.dtype, requires_grad=False)
    local(result).copy_(part)
    return result


def whole(tensor: Any) -> Tensor:
    """A copy on the CPU. All processes that have a part must ask together."""
    mesh, cuts = tensor.device_mesh, [dim for dim, each in enumerate(tensor.placements) if not each.is_replicate()]
    if len(cuts) < 2:
        full: Tensor = tensor.detach().to(mesh.device_type).full_tensor()
        return full.to("cpu", copy=True)
    # torch 2.9 misplaces the uneven parts of a tensor that is cut twice.
    full = torch.zeros(tensor.shape, dtype=tensor.dtype, device=mesh.device_type)
    part_of(full, tensor).copy_(local(tensor))
    for dim in cuts:
        dist.all_reduce(full.view(-1).view(torch.uint8), group=mesh.get_group(dim))
    return full.cpu()
