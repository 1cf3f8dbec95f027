"""Reduce, broadcast and pad, over any nesting. Each first checks that the processes agree."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from paceline.config.clock import clock
from paceline.config.errors import PacelineError, require_same
from paceline.config.kinds import one_of
from paceline.runtime.parcels import exchange_values
from paceline.runtime.team import Team
from paceline.tensors import nested
from paceline.tensors.sharded import require_whole

SAME_SHAPES = "Pass the same nesting, shapes and dtypes on every process."
_REDUCTIONS = one_of("sum", "mean", "min", "max")
_OPS = {
    "sum": dist.ReduceOp.SUM,
    "mean": dist.ReduceOp.SUM,
    "min": dist.ReduceOp.MIN,
    "max": dist.ReduceOp.MAX,
}


def require_numeric(call: str, value: Any) -> None:
    for leaf in nested.leaves(value):
        require_whole(leaf)
        is_number = isinstance(leaf, Tensor | int | float) or (
            isinstance(leaf, np.ndarray | np.generic) and leaf.dtype.kind in "biufc"
        )
        if not is_number and leaf is not None:
            raise PacelineError(f"{call} needs tensors or numbers, but got {type(leaf).__name__}. Use gather.")


def map_numeric(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Apply a function on tensors to every number and array too. Each keeps its kind."""

    def apply(leaf: Any) -> Any:
        if leaf is None:
            return None
        if isinstance(leaf, Tensor):
            return function(leaf.detach())
        result = function(torch.from_numpy(np.array(leaf)))
        return result.numpy() if isinstance(leaf, np.ndarray) else result.item()

    return nested.map_leaves(apply, value)


def reduce(team: Team, value: Any, reduction: str, scale: float, is_real: Callable[[], bool]) -> Any:
    def report() -> tuple[str, bool, list[bool]]:
        require_numeric("reduce", value)
        floats = [isinstance(leaf, float) for leaf in nested.leaves(value) if leaf is not None]
        devices = [each.device.type for each in nested.tensors(value)]  # each kind has a group of its own
        where = f" on {', '.join(devices)}" if set(devices) - {"cpu"} else ""
        return f"{_REDUCTIONS.read(reduction, 'reduction')} of {nested.describe(value)}{where}", is_real(), floats

    descriptions, real, floats = zip(*team.exchange_result("reduce", report), strict=True)
    require_same("what to reduce", descriptions, SAME_SHAPES)
    reduction = _REDUCTIONS.read(reduction, "reduction")
    # A total that starts as 0 is still an int on a process that added nothing to it.
    is_float = map(any, zip(*floats, strict=True))

    def reduce_tensor(tensor: Tensor) -> Tensor:
        dtype = torch.float64 if next(is_float) else torch.int64 if tensor.dtype == torch.bool else tensor.dtype
        sent = torch.int32 if dtype == torch.int16 else dtype  # which NCCL and gloo lack
        total = tensor.to(sent, copy=True, memory_format=torch.contiguous_format)
        if not real[team.rank]:
            total.fill_(_neutral(reduction, dtype))
        if team.size > 1:
            with clock.communication:
                dist.all_reduce(total, _OPS[reduction], team.group(total.device))
        total = total / sum(real) if reduction == "mean" else total.to(dtype)
        return total if scale == 1 else total * scale

    return map_numeric(reduce_tensor, value)


def _neutral(reduction: str, dtype: torch.dtype) -> float:
    if reduction in ("sum", "mean"):
        return 0
    if dtype.is_floating_point:
        return torch.inf if reduction == "min" else -torch.inf
    return torch.iinfo(dtype).max if reduction == "min" else torch.iinfo(dtype).min


def broadcast(team: Team, value: Any, source: int) -> Any:
    """The source's value. Tensors that the other processes pass are also filled in place."""
    targets = list(nested.tensors(value))

    def report() -> tuple[Any, str]:
        if not isinstance(source, int) or not 0 <= source < team.size:
            raise PacelineError(f"from_process is {source!r}, but must be from 0 to {team.size - 1}.")
        return value if team.rank == source else None, nested.describe(targets)

    values, shapes = zip(*exchange_values(team, f"broadcast from process {source}", report), strict=True)
    given = {rank: shape for rank, shape in enumerate(shapes) if shape != "[]" or rank == source}
    require_same("the tensors to broadcast", given, "Pass equal shapes and dtypes, or None on the receivers.")
    if team.rank == source or not targets:
        return values[source]
    remaining = iter(targets)
    with torch.no_grad():
        return nested.map_tensors(lambda tensor: next(remaining).copy_(tensor), values[source])


def pad(team: Team, value: Any, dim: int, fill: float, first: bool) -> Any:
    def has_dim(tensor: Tensor) -> bool:
        return -tensor.ndim <= dim < tensor.ndim

    own = [tensor.shape[dim] if has_dim(tensor) else None for tensor in nested.tensors(value)]
    lengths = team.exchange("pad_across_processes", own)
    require_same(
        "what to pad",
        [f"{len(each)} tensors, {len(each) - each.count(None)} of them with dimension {dim}" for each in lengths],
        SAME_SHAPES,
    )
    longest = (max(length or 0 for length in column) for column in zip(*lengths, strict=True))

    def pad_tensor(tensor: Tensor) -> Tensor:
        target = next(longest)
        if not has_dim(tensor) or tensor.shape[dim] == target:
            return tensor
        shape = list(tensor.shape)
        shape[dim] = target - shape[dim]
        padding = tensor.new_full(shape, fill)
        return torch.cat([padding, tensor] if first else [tensor, padding], dim)

    return nested.map_tensors(pad_tensor, value)
