"""Sending each process's bytes to all the others."""

import struct

import torch
import torch.distributed as dist

from paceline.config.errors import PacelineError
from paceline.shm import backend

_LENGTH = struct.Struct("q")
_FIRST_FRAME = 1024  # most messages fit, and so take one round


def all_gather_bytes(group: dist.ProcessGroup, call: str, data: bytes) -> list[bytes]:
    try:
        if backend.is_shared_memory(group):
            return group.all_gather_bytes(call, data)
        message = _LENGTH.pack(len(data)) + data
        frames = _all_gather_frames(group, message[:_FIRST_FRAME], _FIRST_FRAME)
        ends = [_LENGTH.size + _LENGTH.unpack_from(frame)[0] for frame in frames]
        if max(ends) > _FIRST_FRAME:
            frames = _all_gather_frames(group, message, max(ends))
        return [frame[_LENGTH.size : end] for frame, end in zip(frames, ends, strict=True)]
    except PacelineError:
        raise
    except RuntimeError as error:
        raise PacelineError(
            f"Process {group.rank()} lost the others in {call}: one has ended, or did not come within `timeout`."
        ) from error


def _all_gather_frames(group: dist.ProcessGroup, data: bytes, length: int) -> list[bytes]:
    own = torch.frombuffer(bytearray(data.ljust(length)), dtype=torch.uint8)
    frames = [torch.empty_like(own) for _ in range(group.size())]
    group.allgather([frames], [own]).wait()
    return [frame.numpy().tobytes() for frame in frames]
