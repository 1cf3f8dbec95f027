"""Registers the `shm` backend: shared memory for a group whose members can all attach, and gloo otherwise."""

import sys
from datetime import timedelta
from typing import TYPE_CHECKING, Any, TypeGuard

import torch.distributed as dist

if TYPE_CHECKING:
    from paceline.shm.group import SharedMemoryGroup

NAME = "shm"


def is_shared_memory(group: dist.ProcessGroup) -> TypeGuard["SharedMemoryGroup"]:
    return hasattr(group, "channel")


def register() -> str:
    """Make the backend known to torch, and return the best backend name that this platform has."""
    if sys.platform != "linux":
        return "gloo"
    dist.Backend.register_backend(NAME, _create, devices=["cpu"])
    return NAME


def _create(store: dist.Store, rank: int, size: int, timeout: timedelta) -> Any:
    # Imported here because they need Linux.
    from paceline.shm.channel import Channel, segment_bytes
    from paceline.shm.group import SharedMemoryGroup
    from paceline.shm.segment import Segment

    gloo: Any = dist.ProcessGroupGloo(dist.PrefixStore("gloo", store), rank, size, timeout)
    channel = None
    try:
        segment = Segment.create(segment_bytes(size)) if rank == 0 else Segment.attach(_read(store, "address"))
        channel = Channel(segment, rank, size, timeout.total_seconds())
    except OSError:
        pass  # another host or container; all learn of it below
    if rank == 0:
        store.set("address", segment.address if channel else "none /")
    store.set(f"attached/{rank}", "yes" if channel else "no")
    attached = all(_read(store, f"attached/{peer}") == "yes" for peer in range(size))
    gloo.barrier().wait()  # the store may live in a process that ends as soon as it is done here
    return SharedMemoryGroup(channel, store, gloo) if channel and attached else gloo


def _read(store: dist.Store, key: str) -> str:
    return store.get(key).decode()
