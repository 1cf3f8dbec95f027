"""State that only one stage of a pipeline has."""

from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from paceline.runtime.team import CPU, Team
from paceline.tensors import elsewhere, nested

K = TypeVar("K", int, str)


def with_other_stages(team: Team, own: dict[K, Any]) -> dict[K, Any]:
    """Add the entries that only other stages have, with stand-ins for their tensors."""
    own = {key: entry for key, entry in own.items() if not any(map(elsewhere.is_elsewhere, nested.tensors(entry)))}
    outlines = {id(each): elsewhere.outline(each) for each in nested.tensors(own)}  # one tensor may be in two places
    merged: dict[K, Any] = {}
    for side in team.exchange("save_state", nested.map_tensors(lambda each: outlines[id(each)], own)):
        merged |= nested.map_tensors(lambda like: elsewhere.Elsewhere(like, CPU, "Saved state"), side)
    return dict(sorted((merged | own).items()))


def from_stage(team: Team, owner: int, tensor: Tensor) -> Tensor:
    """A copy on the CPU, for every stage, of what one of them has."""
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, device=CPU)
    if team.rank == owner:
        copy.copy_(tensor)
    if copy.numel():
        dist.broadcast(copy.view(-1).view(torch.uint8), team.members[owner], team.group(CPU))
    return copy
