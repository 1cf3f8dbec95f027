"""Summing or copying many tensors in few collectives."""

import mmap
from collections.abc import Sequence
from functools import cache

import torch
import torch.distributed as dist
from torch import Tensor

from paceline.config import internals
from paceline.runtime.team import Team

# Shared memory has no latency to hide, so only tensors that are cheaper to copy than to send are packed.
_SHARED_MEMORY_BYTES = 128 * 1024
_NETWORK_BYTES = 25 * 1024 * 1024


def group_into_buckets(team: Team, tensors: Sequence[Tensor]) -> list[list[int]]:
    """Positions in `tensors`, grouped by device and dtype, each bucket listed where it fills up."""
    buckets: list[list[int]] = []
    filling: dict[tuple[torch.device, torch.dtype], tuple[list[int], int]] = {}
    limit_on = cache(lambda device: _SHARED_MEMORY_BYTES if team.transport(device) == "shm" else _NETWORK_BYTES)
    for position, tensor in enumerate(tensors):
        if tensor.nbytes >= (limit := limit_on(tensor.device)):
            buckets.append([position])
            continue
        key = (tensor.device, tensor.dtype)
        bucket, size = filling.pop(key, ([], 0))
        bucket.append(position)
        if size + tensor.nbytes >= limit:
            buckets.append(bucket)
        else:
            filling[key] = (bucket, size + tensor.nbytes)
    return buckets + [bucket for bucket, _ in filling.values()]


class Bucket:
    """Tensors laid end to end. A lone contiguous tensor is used where it lies, unless a `snapshot` is needed."""

    def __init__(self, tensors: Sequence[Tensor], snapshot: bool = False) -> None:
        self._tensors = [tensor.detach() for tensor in tensors]
        is_view = len(tensors) == 1 and tensors[0].is_contiguous()
        self._in_place = is_view and not snapshot
        self.flat = self._tensors[0] if self._in_place else internals.flatten(self._tensors)
        if snapshot and self.flat.data_ptr() == tensors[0].data_ptr():
            self.flat = self.flat.clone()

    def write_back(self, wanted: Sequence[bool] | None = None) -> None:
        if not self._in_place:
            pairs = zip(self._tensors, internals.unflatten(self.flat, self._tensors), strict=True)
            kept = [pair for position, pair in enumerate(pairs) if wanted is None or wanted[position]]
            if kept:
                internals.copy_each(*zip(*kept, strict=True))


def sum_in_place(team: Team, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    for positions in group_into_buckets(team, tensors) if team.size > 1 else ():
        sum_as_one(team, [tensors[at] for at in positions])
    return tensors


def sum_as_one(team: Team, tensors: Sequence[Tensor], averages: bool = False) -> None:
    """In place, and in one collective."""
    bucket = Bucket(tensors)
    dist.all_reduce(bucket.flat, dist.ReduceOp.AVG if averages else dist.ReduceOp.SUM, team.group(bucket.flat.device))
    bucket.write_back()


def copy_from_main(team: Team, tensors: Sequence[Tensor]) -> None:
    """`team` is the whole job."""
    # Weights that are mapped from a file are copied at their first write. The main process would pay for that
    # later, with the others waiting; now they are paying too.
    for tensor in tensors:
        if tensor.requires_grad and tensor.is_cpu and tensor.is_contiguous() and tensor.nbytes >= _SHARED_MEMORY_BYTES:
            tensor.data.view(-1).view(torch.uint8)[:: mmap.PAGESIZE].add_(0)
    for positions in group_into_buckets(team, tensors):
        bucket = Bucket([tensors[position].data for position in positions])
        dist.broadcast(bucket.flat.reshape(-1).view(torch.uint8), 0, team.group(bucket.flat.device))
        bucket.write_back()
