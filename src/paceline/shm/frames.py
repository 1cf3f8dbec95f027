"""Bytes of any length through a group that moves only tensors of one size."""

import struct
from collections import deque
from typing import Any
from weakref import WeakKeyDictionary

import torch

_LENGTH = struct.Struct("q")
_SMALLEST_FRAME, _LARGEST_FRAME = 1024, 64 * 1024
_recent: WeakKeyDictionary[Any, deque[int]] = WeakKeyDictionary()


def all_gather(group: Any, data: bytes) -> list[bytes]:
    """A message that is no longer than a recent one takes one round. All have seen the same, and so size it alike."""
    recent = _recent.setdefault(group, deque(maxlen=32))
    first_frame = max([_SMALLEST_FRAME, *(length for length in recent if length <= _LARGEST_FRAME)])
    message = _LENGTH.pack(len(data)) + data
    frames = _all_gather_frames(group, message[:first_frame], first_frame)
    ends = [_LENGTH.size + _LENGTH.unpack_from(frame)[0] for frame in frames]
    recent.append(max(ends))
    if max(ends) > first_frame:
        frames = _all_gather_frames(group, message, max(ends))
    return [frame[_LENGTH.size : end] for frame, end in zip(frames, ends, strict=True)]


def _all_gather_frames(group: Any, data: bytes, length: int) -> list[bytes]:
    own = torch.frombuffer(bytearray(data.ljust(length)), dtype=torch.uint8)
    frames = [torch.empty_like(own) for _ in range(group.size())]
    group.allgather([frames], [own]).wait()
    return [frame.numpy().tobytes() for frame in frames]
