"""Messages from one process to another. Sending never waits, so no order of sends can deadlock."""

import pickle
from collections.abc import Hashable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from paceline.runtime import parcels
from paceline.runtime.team import CPU, Team


class Post:
    def __init__(self, team: Team, device: torch.device) -> None:
        """All processes of the job must make theirs together."""
        self._team = team
        # NCCL runs a group's calls in order, so a send would hold up a receive that its peer is waiting to serve.
        self._groups = {("cpu", goes_up): team.group(CPU) for goes_up in (False, True)}
        if device.type != "cpu":
            self._groups |= {(device.type, goes_up): team.group(device, f"post {goes_up}") for goes_up in (False, True)}
        self._sending: list[tuple[Any, Tensor]] = []
        self._early: dict[Hashable, Any] = {}

    def send(self, rank: int, key: Hashable, value: Any) -> None:
        packer = parcels.Packer()
        skeleton = packer.pack("A pipeline", (key, value))
        payloads = [packer.payload(kind, length) for kind, length in packer.lengths.items()]
        head = torch.frombuffer(bytearray(pickle.dumps((skeleton, dict(packer.lengths)))), dtype=torch.uint8)
        for part in (torch.tensor([len(head)], device=CPU), head, *filter(torch.numel, payloads)):
            group = self._groups[part.device.type, rank > self._team.rank]
            self._sending.append((dist.isend(part, self._team.members[rank], group), part))

    def receive(self, rank: int, key: Hashable) -> Any:
        def take(length: int, kind: str = "cpu", dtype: torch.dtype = torch.uint8) -> Tensor:
            part = torch.empty(length, dtype=dtype, device=kind)
            if length:
                dist.recv(part, self._team.members[rank], self._groups[kind, rank < self._team.rank])
            return part

        while key not in self._early:
            skeleton, lengths = pickle.loads(take(int(take(1, dtype=torch.int64))).numpy().data)
            name, value = parcels.unpack(skeleton, {kind: take(length, kind) for kind, length in lengths.items()})
            self._early[name] = value
        return self._early.pop(key)

    def finish(self) -> None:
        while self._sending:
            self._sending.pop()[0].wait()
