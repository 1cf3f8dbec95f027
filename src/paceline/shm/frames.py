"""Bytes of any length through a group that moves only tensors of one size."""

import struct
from typing import Any

import torch

_LENGTH = struct.Struct("q")
FIRST_FRAME = 1024  # most messages fit, and so take one round


def all_gather(group: Any, data: bytes, first_frame: int = FIRST_FRAME) -> list[bytes]:
    message = _LENGTH.pack(len(data)) + data
    frames = _all_gather_frames(group, message[:first_frame], first_frame)
    ends = [_LENGTH.size + _LENGTH.unpack_from(frame)[0] for frame in frames]
    if max(ends) > first_frame:
        frames = _all_gather_frames(group, message, max(ends))
    return [frame[_LENGTH.size : end] for frame, end in zip(frames, ends, strict=True)]


def _all_gather_frames(group: Any, data: bytes, length: int) -> list[bytes]:
    own = torch.frombuffer(bytearray(data.ljust(length)), dtype=torch.uint8)
    frames = [torch.empty_like(own) for _ in range(group.size())]
    group.allgather([frames], [own]).wait()
    return [frame.numpy().tobytes() for frame in frames]
