"""Sending any Python value to all processes. Its tensors travel on their own device, outside the pickle."""

import io
import pickle
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from paceline.config.clock import clock
from paceline.config.errors import PacelineError
from paceline.runtime.team import Team
from paceline.tensors.elsewhere import here
from paceline.tensors.sharded import require_whole

_ALIGNMENT = 16  # enough to view the bytes as any dtype


class Packer(pickle.Pickler):
    """Pickles a value without its tensors, which go into one payload for each kind of device."""

    def __init__(self) -> None:
        self._file = io.BytesIO()
        super().__init__(self._file, pickle.HIGHEST_PROTOCOL)
        self.tensors: dict[str, list[tuple[int, Tensor]]] = defaultdict(list)
        self.lengths: dict[str, int] = defaultdict(int)

    def pack(self, call: str, value: Any) -> bytes:
        try:
            self.dump(value)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise PacelineError(f"{call} cannot send this value to other processes: {error}") from error
        return self._file.getvalue()

    def write(self, kind: str, payload: Tensor) -> Tensor:
        for offset, tensor in self.tensors[kind]:
            _view(payload, offset, tensor.dtype, tensor.shape).copy_(tensor.detach())
        return payload

    def persistent_id(self, value: Any) -> Any:
        if not isinstance(value, Tensor) or value.layout != torch.strided:
            return None
        require_whole(here(value))
        kind = value.device.type
        offset = self.lengths[kind]
        self.tensors[kind].append((offset, value))
        self.lengths[kind] += aligned(value.nbytes)
        return kind, offset, value.dtype, tuple(value.shape)


class _Unpacker(pickle.Unpickler):
    def __init__(self, skeleton: bytes, payloads: dict[str, Tensor]) -> None:
        super().__init__(io.BytesIO(skeleton))
        self._payloads = payloads

    def persistent_load(self, place: Any) -> Tensor:
        kind, offset, dtype, shape = place
        return _view(self._payloads[kind], offset, dtype, shape)


def aligned(length: int) -> int:
    return -(-length // _ALIGNMENT) * _ALIGNMENT


def unpack(skeleton: bytes, payloads: dict[str, Tensor]) -> Any:
    return _Unpacker(skeleton, payloads).load()


def exchange_values(team: Team, call: str, compute: Callable[[], Any]) -> list[Any]:
    """Every process's `compute()`, in rank order. Tensors from the others are views of one buffer."""
    if team.size == 1:
        return [compute()]
    packer, own = Packer(), None

    def pack() -> tuple[bytes, dict[str, int]]:
        nonlocal own
        own = compute()
        return packer.pack(call, own), dict(packer.lengths)

    messages = team.exchange_result(call, pack)
    payloads: list[dict[str, Tensor]] = [{} for _ in messages]
    for kind in sorted({kind for _, lengths in messages for kind in lengths}):
        lengths = [lengths.get(kind, 0) for _, lengths in messages]
        with clock.communication:
            for payload, received in zip(payloads, _transfer(team, kind, lengths, packer), strict=True):
                payload[kind] = received
    return [
        own if rank == team.rank else unpack(skeleton, payloads[rank]) for rank, (skeleton, _) in enumerate(messages)
    ]


def _transfer(team: Team, kind: str, lengths: list[int], packer: Packer) -> list[Tensor]:
    senders = [rank for rank, length in enumerate(lengths) if length]
    own = packer.write(kind, torch.empty(max(lengths), dtype=torch.uint8, device=kind))
    group = team.group(own.device)
    if len(senders) > 1:
        received = [torch.empty_like(own) for _ in lengths]
        dist.all_gather(received, own, group)
        return received
    if senders:
        dist.broadcast(own, team.members[senders[0]], group)
    return [own] * team.size


def _view(payload: Tensor, offset: int, dtype: torch.dtype, shape: Any) -> Tensor:
    return payload[offset : offset + torch.Size(shape).numel() * dtype.itemsize].view(dtype).view(shape)
