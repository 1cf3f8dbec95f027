"""What the process groups that use shared memory have in common."""

# torch declares these methods with overloads and argument names that differ from release to release.
# mypy: disable-error-code="override"

from collections.abc import Callable
from datetime import timedelta
from functools import lru_cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from paceline.config import internals
from paceline.shm.channel import Channel, label
from paceline.shm.queue import Queue, Work

_SUM = dist.ReduceOp.SUM


class ChannelGroup(dist.ProcessGroup):
    """A group with a channel to the members on its host. gloo serves every call that a subclass does not."""

    transport: str

    def __init__(self, channel: Channel, store: dist.Store, gloo: Any) -> None:
        super().__init__(gloo.rank(), gloo.size())
        self._store, self._gloo = store, gloo
        internals.attach_gloo(self, gloo)
        self.channel = channel
        self._queue = Queue(channel)
        self._done = Work([], None)  # nobody reads a blocking call's outputs from its handle

    def getBackendName(self) -> str:
        return "shm"

    def get_group_store(self) -> dist.Store:
        return self._store

    def set_timeout(self, timeout: timedelta) -> None:
        self.channel.timeout = timeout.total_seconds()
        super().set_timeout(timeout)

    def shutdown(self) -> None:
        self._queue.close()
        self.channel.close()
        super().shutdown()

    def all_gather_bytes(self, name: str, data: bytes) -> list[bytes]:
        """Every process's bytes, of any length. `name` is what the others see if they are in another call."""
        raise NotImplementedError

    def _start(self, opts: Any, outputs: list[Tensor], collective: Callable[..., None], *arguments: Any) -> Work:
        is_async = getattr(opts, "asyncOp", None)  # direct callers may pass no options, and read the handle
        if is_async:
            return self._queue.start(outputs, collective, *arguments)
        self._queue.run(collective, *arguments)
        return Work(outputs, None) if is_async is None else self._done


@lru_cache(maxsize=4096)
def describe(name: str, dtype: torch.dtype | None = None, *shapes: torch.Size) -> bytes:
    return label(f"{name} of {dtype} {' '.join(str(tuple(shape)) for shape in shapes)}" if shapes else name)


def listed(tensors: Tensor | list[Tensor]) -> list[Tensor]:
    return tensors if isinstance(tensors, list) else [tensors]


def reduction(opts: Any) -> str:
    """The reduction's name, from an options object or from the bare operation that direct callers pass."""
    op = getattr(opts, "reduceOp", opts)
    return "sum" if op is None or op == _SUM else str(getattr(op, "op", op).name).lower()


def flattened(tensor: Tensor) -> Tensor:
    """The tensor in one dimension, unseen by autograd: a view where possible, otherwise a copy."""
    data = tensor.data
    return data if data.stride() == (1,) else data.contiguous().as_strided((data.numel(),), (1,))


def write_back(tensor: Tensor, flat: Tensor) -> None:
    if not tensor.is_contiguous():
        tensor.data.copy_(flat.view(tensor.shape))
