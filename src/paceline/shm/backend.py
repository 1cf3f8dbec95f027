"""Registers the `shm` backend: shared memory among the members of a group that can attach, and gloo between them."""

import os
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeGuard

import torch.distributed as dist

from paceline.config.errors import ranks_by_side
from paceline.config.system import IS_LINUX

if TYPE_CHECKING:
    from paceline.shm.base import ChannelGroup

NAME = "shm"


def has_channel(group: dist.ProcessGroup) -> TypeGuard["ChannelGroup"]:
    return hasattr(group, "channel")


def transport_of(group: dist.ProcessGroup) -> str:
    return group.transport if has_channel(group) else "gloo"


def register() -> str:
    """Make the backend known to torch, and return the best backend name that this platform has."""
    if not IS_LINUX:
        return "gloo"
    dist.Backend.register_backend(NAME, _create, devices=["cpu"])
    return NAME


def _create(store: dist.Store, rank: int, size: int, timeout: timedelta) -> Any:
    # Imported here because they need Linux.
    from paceline.shm.channel import Channel, segment_bytes
    from paceline.shm.group import SharedMemoryGroup
    from paceline.shm.segment import Segment
    from paceline.shm.tiered import TieredGroup

    def from_all(topic: str, own: str) -> list[str]:
        store.set(f"{topic}/{rank}", own)
        return [value.decode() for value in store.multi_get([f"{topic}/{peer}" for peer in range(size)])]

    gloo: Any = dist.ProcessGroupGloo(dist.PrefixStore("gloo", store), rank, size, timeout)
    hosts = list(ranks_by_side(dict(enumerate(from_all("host", _host_key())))).values())
    here = next(ranks for ranks in hosts if rank in ranks)
    leads, channel = rank == here[0], None
    with suppress(OSError):  # such as another user's process; all learn of it below
        address = None if leads else store.get(f"address/{here[0]}").decode()
        segment = Segment.create(segment_bytes(len(here))) if address is None else Segment.attach(address)
        channel = Channel(segment, here, rank, timeout.total_seconds())
    if leads:
        store.set(f"address/{rank}", segment.address if channel else "none /")
    group = gloo
    if "no" not in from_all("attached", "yes" if channel else "no") and channel:
        if len(hosts) == 1:
            group = SharedMemoryGroup(channel, store, gloo)
        else:
            group = TieredGroup(channel, store, gloo, hosts, timeout)
    gloo.barrier().wait()  # the store may live in a process that ends as soon as it is done here
    return group


def _host_key() -> str:
    """Equal for processes that can see each other in `/proc`, and have no network between them."""
    try:
        spaces = [Path(f"/proc/self/ns/{name}").readlink() for name in ("pid", "net")]
        return f"{Path('/proc/sys/kernel/random/boot_id').read_text()} {spaces}"
    except OSError:  # a sandbox may hide them; attaching is the proof in any case
        return os.uname().nodename
