"""Sending finished buckets of gradients while backward is still running, on transports that have latency.

The buckets are those of the previous two steps, and go in that order on every process. A wrong guess costs time
only: what was not sent, or changed after it was sent, is summed at the end.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from paceline.parallel.buckets import Bucket
from paceline.runtime.team import Team

# A group of their own, since processes may reach other collectives, such as BatchNorm's, in between.
_PURPOSE = "gradients"


class Overlap:
    def __init__(self, team: Team, parameters: list[Tensor], plan: list[list[int]]) -> None:
        self.changed: set[int] = set()
        self._team, self._parameters, self._plan = team, parameters, plan
        self._missing = [set(numbers) for numbers in plan]
        self._bucket_of = {number: position for position, numbers in enumerate(plan) for number in numbers}
        self._in_flight: list[tuple[Bucket, Any]] = []

    @property
    def sent(self) -> int:
        return len(self._in_flight)

    def note(self, number: int) -> None:
        position = self._bucket_of.get(number)
        if position is None:
            return
        if position < self.sent:
            self.changed.add(number)
        self._missing[position].discard(number)
        while self.sent < len(self._plan) and not self._missing[self.sent]:
            self._send_next()

    def send_rest(self) -> None:
        """Before waiting for the others. On a GPU, a bucket that only they have sent can hold up their hosts."""
        while self.sent < len(self._plan):
            self.changed |= self._missing[self.sent]
            self._send_next()

    def finish(self, buckets: int, stale: set[int]) -> set[int]:
        """Catch up with the process that sent most, and return the parameters whose gradients are now summed."""
        while self.sent < buckets:
            self._send_next()
        for numbers, (bucket, work) in zip(self._plan, self._in_flight, strict=False):
            work.wait()
            bucket.write_back([number not in stale for number in numbers])
        return {number for numbers in self._plan[:buckets] for number in numbers} - stale

    def _send_next(self) -> None:
        parameters = [self._parameters[number] for number in self._plan[self.sent]]
        gradients = [torch.zeros_like(p) if p.grad is None or p.grad.is_sparse else p.grad for p in parameters]
        bucket = Bucket(gradients, snapshot=True)
        group = self._team.group(bucket.flat.device, _PURPOSE)
        self._in_flight.append((bucket, dist.all_reduce(bucket.flat, group=group, async_op=True)))


def can_overlap(team: Team, parameters: list[Tensor]) -> bool:
    """Whether sending early would help. If so, makes its groups, so all processes must ask together."""
    devices = sorted({parameter.device for parameter in parameters}, key=str)
    if all(team.transport(device) == "shm" for device in devices):
        return False
    for device in devices:
        # NCCL connects at a group's first call, and waits there for all.
        dist.all_reduce(torch.zeros(1, device=device), group=team.group(device, _PURPOSE))
    return True
