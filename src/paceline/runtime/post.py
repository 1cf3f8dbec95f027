"""Messages from one process to another. Sending never waits, so no order of sends can deadlock.

gloo moves nothing until the receiver asks, and asking takes a round trip. So a receive is always posted ahead, with
room for the longest message so far. Only a longer one needs a second part.
"""

import pickle
import struct
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from paceline.config.clock import clock
from paceline.runtime import parcels
from paceline.runtime.team import CPU, Team

_LENGTHS = struct.Struct("qq")  # of the message, and of its part before the tensors


class Post:
    def __init__(self, team: Team, device: torch.device) -> None:
        """All processes of the job must make theirs together."""
        self._team, self._group = team, team.group(CPU)
        # NCCL runs a group's calls in order, so a send would hold up a receive that its peer is waiting to serve.
        self._on_device = [team.group(device, way) for way in ("down", "up") if device.type != "cpu"]
        self._room: dict[tuple[int, int], int] = defaultdict(lambda: _LENGTHS.size)
        self._expected: Counter[int] = Counter()
        self._posted: dict[int, tuple[Any, Tensor]] = {}
        self._sending: list[tuple[Any, Tensor]] = []
        self._early: dict[Hashable, Any] = {}

    def expect(self, senders: Iterable[int]) -> None:
        """One for each message that is to come."""
        self._expected.update(senders)
        for rank in self._expected:
            self._post(rank)

    def send(self, rank: int, key: Hashable, value: Any) -> None:
        packer, peer, link = parcels.Packer(), self._team.members[rank], (self._team.rank, rank)
        skeleton = packer.pack("A pipeline", (key, value))
        head = pickle.dumps((skeleton, elsewhere := {k: n for k, n in packer.lengths.items() if k != "cpu"}))
        start = parcels.aligned(_LENGTHS.size + len(head))
        message = torch.empty(start + packer.lengths["cpu"], dtype=torch.uint8, device=CPU)
        message.numpy().data[: _LENGTHS.size + len(head)] = _LENGTHS.pack(len(message), start) + head
        packer.write("cpu", message[start:])
        room, self._room[link] = self._room[link], max(self._room[link], len(message))
        parts = [(part, self._group) for part in message.tensor_split([room])]
        for kind, length in elsewhere.items():
            payload = packer.write(kind, torch.empty(length, dtype=torch.uint8, device=kind))
            parts.append((payload, self._on_device[rank > self._team.rank]))
        self._sending += ((dist.isend(part, peer, group), part) for part, group in parts if len(part))

    def receive(self, rank: int, key: Hashable) -> Any:
        while key not in self._early:
            name, value = self._take(rank)
            self._early[name] = value
        return self._early.pop(key)

    def finish(self) -> None:
        while self._sending:
            self._sending.pop()[0].wait()

    def _post(self, rank: int) -> None:
        if self._expected[rank]:
            self._expected[rank] -= 1
            room = torch.empty(self._room[rank, self._team.rank], dtype=torch.uint8, device=CPU)
            self._posted[rank] = dist.irecv(room, self._team.members[rank], self._group), room

    def _take(self, rank: int) -> Any:
        (work, message), peer = self._posted.pop(rank), self._team.members[rank]
        with clock.waiting:
            work.wait()
        length, start = _LENGTHS.unpack_from(message.numpy().data)
        if length > len(message):
            dist.recv(rest := message.new_empty(length - len(message)), peer, self._group)
            message, self._room[rank, self._team.rank] = torch.cat([message, rest]), length
        self._post(rank)
        skeleton, lengths = pickle.loads(message[_LENGTHS.size : start].numpy().data)
        payloads = {kind: torch.empty(length, dtype=torch.uint8, device=kind) for kind, length in lengths.items()}
        for payload in filter(len, payloads.values()):
            dist.recv(payload, peer, self._on_device[rank < self._team.rank])
        return parcels.unpack(skeleton, payloads | {"cpu": message[start:]})
