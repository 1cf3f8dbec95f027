"""Collectives on flat tensors, a slot at a time. Sums run in rank order, so all get the same bits."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from paceline.shm.channel import Channel, of_message

_COMBINE: dict[str, Callable[..., Tensor]] = {
    "sum": torch.add,
    "avg": torch.add,
    "product": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
    "band": torch.bitwise_and,
    "bor": torch.bitwise_or,
    "bxor": torch.bitwise_xor,
}
REDUCTIONS = frozenset(_COMBINE)

# Above this, reading every process's whole tensor costs more than a second meeting.
_ONE_ROUND_BYTES = 32 * 1024


def all_reduce(channel: Channel, call: bytes, tensor: Tensor, op: str) -> None:
    if channel.size > 2 and tensor.nbytes > _ONE_ROUND_BYTES:
        parts = tensor.tensor_split(channel.size)
        reduce_scatter(channel, call, parts[channel.rank], parts, op)
        all_gather(channel, call, parts, parts[channel.rank])
        return
    for piece in _pieces(channel, tensor):
        slots = channel.slots(piece.dtype, piece.numel())
        slots[channel.rank].copy_(piece)
        channel.meet(call)
        if channel.size == 2:  # reading its own slot back would take the memory from the peer that is next to write it
            slots = [piece, slots[1]] if channel.rank == 0 else [slots[0], piece]
        reduce_into(piece, slots, op)


def reduce_scatter(channel: Channel, call: bytes, output: Tensor, inputs: Sequence[Tensor], op: str) -> None:
    step = channel.slot_bytes // output.itemsize // channel.size
    for start in range(0, max(1, *(part.numel() for part in inputs)), step):
        slots = channel.slots(output.dtype, step * channel.size)
        for rank, part in enumerate(inputs):
            piece = part[start : start + step]
            slots[channel.rank].narrow(0, rank * step, piece.numel()).copy_(piece)
        channel.meet(call)
        result = output[start : start + step]
        reduce_into(result, [slot.narrow(0, channel.rank * step, result.numel()) for slot in slots], op)


def all_gather(channel: Channel, call: bytes, outputs: Sequence[Tensor], own: Tensor) -> None:
    step = channel.slot_bytes // own.itemsize
    for start in range(0, max(1, *(output.numel() for output in outputs)), step):
        slots = channel.slots(own.dtype, step)
        piece = own[start : start + step]
        slots[channel.rank][: piece.numel()] = piece
        channel.meet(call)
        for slot, output in zip(slots, outputs, strict=True):
            if output is not own:
                piece = output[start : start + step]
                piece.copy_(slot[: piece.numel()])


def broadcast(channel: Channel, call: bytes, tensor: Tensor, root: int) -> None:
    for piece in _pieces(channel, tensor):
        slot = channel.slots(piece.dtype, piece.numel())[root]
        if channel.rank == root:
            slot.copy_(piece)
        channel.meet(call)
        if channel.rank != root:
            piece.copy_(slot)


def all_gather_bytes(channel: Channel, call: bytes, data: bytes) -> list[bytes]:
    """Each round carries how much a process has left to send, and as much of that as fits."""
    room, call = channel.slot_bytes - 8, of_message(call)
    received: list[list[bytes]] = [[] for _ in range(channel.size)]
    rest = memoryview(data)
    while True:
        slots = channel.raw_slots()
        piece = len(rest).to_bytes(8) + rest[:room]
        slots[channel.rank][: len(piece)] = piece
        channel.meet(call)
        left = [int.from_bytes(slot[:8]) for slot in slots]
        for pieces, slot, length in zip(received, slots, left, strict=True):
            pieces.append(bytes(slot[8 : 8 + length]))
        if max(left) <= room:
            return [b"".join(pieces) for pieces in received]
        rest = rest[room:]


def divide(total: Tensor, count: int) -> None:
    whole = not (total.is_floating_point() or total.is_complex())
    total.div_(count, rounding_mode="trunc" if whole else None)


def _pieces(channel: Channel, tensor: Tensor) -> Sequence[Tensor]:
    if tensor.nbytes <= channel.slot_bytes:
        return (tensor,)
    return torch.split(tensor, channel.slot_bytes // tensor.itemsize)


def reduce_into(result: Tensor, parts: Sequence[Tensor], op: str) -> None:
    if len(parts) == 1:
        result.copy_(parts[0])
        return
    combine = _COMBINE[op]
    combine(parts[0], parts[1], out=result)
    for part in parts[2:]:
        combine(result, part, out=result)
    if op == "avg":
        divide(result, len(parts))
