"""Collectives that autograd can pass through, any number of times."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from paceline.runtime.team import Team

_MESSAGE_BYTES = 60 * 1024  # what fits in one frame


class SumOverProcesses(torch.autograd.Function):
    """A sum whose gradient is the sum of all processes' gradients. One that is not `real` adds nothing."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, team: Team, real: bool) -> Tensor:
        ctx.team, ctx.real = team, real
        total = tensor.clone(memory_format=torch.contiguous_format)
        return _sum(team, total if real else total.zero_())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return SumOverProcesses.apply(gradient, ctx.team, ctx.real), None, None


NODE_NAME = "SumOverProcessesBackward"


def _sum(team: Team, own: Tensor) -> Tensor:
    """A message compares the calls first, and carries a small tensor too."""
    call = f"a sum of {own.dtype} {tuple(own.shape)} for BatchNorm or gather(grad=True)"
    if own.is_cpu and 0 < own.nbytes <= _MESSAGE_BYTES:
        parts = b"".join(team.exchange(call, own.view(-1).view(torch.uint8).numpy().tobytes()))
        return torch.frombuffer(bytearray(parts), dtype=own.dtype).view(team.size, *own.shape).sum(0)
    team.exchange(call, None)
    dist.all_reduce(own, group=team.group(own.device))
    return own


def gather_rows(team: Team, tensor: Tensor, rows: list[int], real: bool) -> Tensor:
    """The first `rows[rank]` rows of each process's tensor, joined in rank order."""
    before, after = (
        tensor.new_zeros(sum(others), *tensor.shape[1:]) for others in (rows[: team.rank], rows[team.rank + 1 :])
    )
    result: Tensor = SumOverProcesses.apply(torch.cat([before, tensor[: rows[team.rank]], after]), team, real)
    return result
