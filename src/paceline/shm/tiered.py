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
from paceline.shm import algorithms
from paceline.shm.base import ChannelGroup, describe, flattened, listed, reduction, write_back
from paceline.shm.channel import Channel, mismatch, of_message
from paceline.shm.wire import Wire

_HEAD_START = 1.0  # the leader's wait for the network ends first, so that the error is not about the leader
_WIRE_BYTES = 256 * 1024  # up to this, for all hosts together, each gets every host's tensor and sums them itself


class TieredGroup(ChannelGroup):
    """All-reduce and Paceline's own messages in two tiers. The first process of a host is its leader."""

    def __init__(self, channel: Channel, store: dist.Store, gloo: Any, hosts: list[list[int]], timeout: timedelta):
        super().__init__(channel, store, gloo)
        self.transport = "shm+gloo" if len(hosts) < gloo.size() else "gloo"
        self._hosts = hosts
        self._wire: Wire | None = None
        if channel.rank == 0:
            place = hosts.index(channel.members)
            self._wire = Wire(dist.ProcessGroupGloo(dist.PrefixStore("leaders", store), place, len(hosts), timeout))
            self._queue.on_failure = self._wire.close  # or the other hosts would wait
        self.set_timeout(timeout)

    def set_timeout(self, timeout: timedelta) -> None:
        super().set_timeout(timeout)
        if self._wire:
            self._wire.set_timeout(timeout)
        else:
            self.channel.timeout += _HEAD_START

    def shutdown(self) -> None:
        super().shutdown()
        if self._wire:
            self._wire.close()

    def all_gather_bytes(self, name: str, data: bytes) -> list[bytes]:
        return self._queue.run(self._all_gather_bytes, name, data)

    def barrier(self, opts: Any = None, **_: Any) -> Any:
        return self._start(opts, [], self._barrier, describe("barrier"))

    def allreduce(self, tensors: Any, opts: Any = None) -> Any:
        tensors, op = listed(tensors), reduction(opts)
        if len(tensors) != 1 or tensors[0].is_sparse or op not in algorithms.REDUCTIONS:
            return self._gloo.allreduce(tensors, opts or dist.AllreduceOptions())
        return self._start(opts, tensors, self._all_reduce, tensors[0], op)

    def _all_reduce(self, tensor: Tensor, op: str) -> None:
        flat, call = flattened(tensor), describe(f"all_reduce({op})", tensor.dtype, tensor.shape)
        combine = "sum" if op == "avg" else op
        if self.channel.size > 1:
            algorithms.all_reduce(self.channel, call, flat, combine)
        if self._wire:
            self._reduce_between_hosts(call, flat, combine)
        if self.channel.size > 1:
            algorithms.broadcast(self.channel, call, flat, 0)
        if op == "avg":
            algorithms.divide(flat, self.size())
        write_back(tensor, flat)

    def _reduce_between_hosts(self, call: bytes, flat: Tensor, op: str) -> None:
        if 0 < flat.nbytes * len(self._hosts) <= _WIRE_BYTES:
            parts = self._between_hosts(call, flat.view(torch.uint8).numpy().tobytes())
            algorithms.reduce_into(flat, [torch.frombuffer(bytearray(part), dtype=flat.dtype) for part in parts], op)
            return
        self._between_hosts(call, b"")
        with self._crossing(call) as wire:
            wire.all_reduce(flat, op)

    def _barrier(self, call: bytes) -> None:
        self.channel.meet(call)
        if self._wire:
            self._between_hosts(call, b"")
        self.channel.meet(call)

    def _all_gather_bytes(self, name: str, data: bytes) -> list[bytes]:
        call = describe(name)
        everywhere = []
        here = self._within_host(call, data)
        if self._wire:
            everywhere = self._between_hosts(of_message(call), pickle.dumps(here))
        by_rank: dict[int, bytes] = {}
        by_host = pickle.loads(self._within_host(call, pickle.dumps(everywhere))[0])
        for ranks, parts in zip(self._hosts, by_host, strict=True):
            by_rank.update(zip(ranks, pickle.loads(parts), strict=True))
        return [by_rank[rank] for rank in range(self.size())]

    def _within_host(self, call: bytes, data: bytes) -> list[bytes]:
        return algorithms.all_gather_bytes(self.channel, call, data) if self.channel.size > 1 else [data]

    def _between_hosts(self, call: bytes, data: bytes) -> list[bytes]:
        """Each leader's data. Messages name their own calls, and whoever reads them compares those."""
        with self._crossing(call) as wire:
            received = wire.all_gather(call + data)
        calls = [each[: len(call)] for each in received]
        if len(set(calls)) > 1 and any(each != of_message(each) for each in calls):
            with self._crossing(call) as wire:
                sites = wire.all_gather(self.channel.where(call).encode(errors="replace"))
            raise mismatch(
                {rank: site.decode() for ranks, site in zip(self._hosts, sites, strict=True) for rank in ranks}
            )
        return [each[len(call) :] for each in received]

    @contextmanager
    def _crossing(self, call: bytes) -> Iterator[Wire]:
        assert self._wire
        try:
            yield self._wire
        except (RuntimeError, OSError) as error:
            raise PeerLostError(
                f"Process {self.rank()} lost the other hosts in {self.channel.where(call)}: a process has ended, or "
                f"did not come within `timeout` ({error})."
            ) from error
