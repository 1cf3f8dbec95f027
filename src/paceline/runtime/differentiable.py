"""Collectives that autograd can pass through, any number of times."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from paceline.runtime.world import World


class SumOverProcesses(torch.autograd.Function):
    """A sum whose gradient is the sum of all processes' gradients. One that is not `real` adds nothing."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, world: World, real: bool) -> Tensor:
        ctx.world, ctx.real = world, real
        total = tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total if real else total.zero_(), group=world.group(total.device))
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return SumOverProcesses.apply(gradient, ctx.world, ctx.real), None, None


NODE_NAME = "SumOverProcessesBackward"


def gather_rows(world: World, tensor: Tensor, rows: list[int], real: bool) -> Tensor:
    """The first `rows[rank]` rows of each process's tensor, joined in rank order."""
    before, after = (
        tensor.new_zeros(sum(others), *tensor.shape[1:]) for others in (rows[: world.rank], rows[world.rank + 1 :])
    )
    result: Tensor = SumOverProcesses.apply(torch.cat([before, tensor[: rows[world.rank]], after]), world, real)
    return result
