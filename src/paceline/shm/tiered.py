"""A group on several hosts: each combines its processes' data in shared memory, and one copy crosses the network."""

# torch declares these methods with overloads and argument names that differ from release to release.
# mypy: disable-error-code="override"

import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from paceline.config.errors import PeerLostError
from paceline.shm import algorithms, frames
from paceline.shm.base import ChannelGroup, describe, flattened, listed, reduction, write_back
from paceline.shm.channel import Channel

_HEAD_START = 1.0  # the leader's wait for the network ends first, so that the error is not about the leader


class TieredGroup(ChannelGroup):
    """All-reduce and Paceline's own messages in two tiers. The first process of a host is its leader."""

    transport = "shm+gloo"

    def __init__(self, channel: Channel, store: dist.Store, gloo: Any, hosts: list[list[int]], timeout: timedelta):
        super().__init__(channel, store, gloo)
        self._hosts = hosts
        self._leaders: Any = None
        if channel.rank == 0:
            place = hosts.index(channel.members)
            self._leaders = dist.ProcessGroupGloo(dist.PrefixStore("leaders", store), place, len(hosts), timeout)
        self.set_timeout(timeout)

    def set_timeout(self, timeout: timedelta) -> None:
        super().set_timeout(timeout)
        if self._leaders is None:
            self.channel.timeout += _HEAD_START
        else:
            self._leaders.set_timeout(timeout)

    def shutdown(self) -> None:
        super().shutdown()
        self._leaders = None  # which closes its connections, so that the other hosts do not wait

    def all_gather_bytes(self, name: str, data: bytes) -> list[bytes]:
        return self._queue.run(self._all_gather_bytes, name, data)

    def barrier(self, opts: Any = None, **_: Any) -> Any:
        self._queue.run(lambda: None)  # as gloo's does, it waits for the calls before it
        return self._gloo.barrier(opts or dist.BarrierOptions())

    def allreduce(self, tensors: Any, opts: Any = None) -> Any:
        tensors, op = listed(tensors), reduction(opts)
        if len(tensors) != 1 or tensors[0].is_sparse or op not in algorithms.REDUCTIONS:
            return self._gloo.allreduce(tensors, opts or dist.AllreduceOptions())
        return self._start(opts, tensors, self._all_reduce, tensors[0], op)

    def _all_reduce(self, tensor: Tensor, op: str) -> None:
        flat, call = flattened(tensor), describe(f"all_reduce({op})", tensor.dtype, tensor.shape)
        combine = "sum" if op == "avg" else op
        algorithms.all_reduce(self.channel, call, flat, combine)
        if self._leaders is not None:
            with self._crossing("all_reduce"):
                sent = flat.int() if flat.dtype == torch.int16 else flat  # which gloo lacks
                self._leaders.allreduce([sent], getattr(dist.ReduceOp, combine.upper())).wait()
                flat.copy_(sent)
        algorithms.broadcast(self.channel, call, flat, 0)
        if op == "avg":
            algorithms.divide(flat, self.size())
        write_back(tensor, flat)

    def _all_gather_bytes(self, name: str, data: bytes) -> list[bytes]:
        call = describe(name)
        here = algorithms.all_gather_bytes(self.channel, call, data)
        everywhere = b""
        if self._leaders is not None:
            with self._crossing(name):
                everywhere = pickle.dumps(frames.all_gather(self._leaders, pickle.dumps(here)))
        by_host = pickle.loads(algorithms.all_gather_bytes(self.channel, call, everywhere)[0])
        by_rank: dict[int, bytes] = {}
        for ranks, parts in zip(self._hosts, by_host, strict=True):
            by_rank.update(zip(ranks, pickle.loads(parts), strict=True))
        return [by_rank[rank] for rank in range(self.size())]

    @contextmanager
    def _crossing(self, name: str) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise PeerLostError(
                f"Process {self.rank()} lost the other hosts in {name}: a process has ended, or did not come within "
                f"`timeout`. gloo says: {error}"
            ) from error
