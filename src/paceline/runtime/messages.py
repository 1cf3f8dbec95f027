"""Sending each process's bytes to all the others."""

import torch.distributed as dist

from paceline.config.errors import PacelineError, PeerLostError
from paceline.config.sites import call_site
from paceline.shm import backend, frames


def all_gather_bytes(group: dist.ProcessGroup, call: str, data: bytes) -> list[bytes]:
    try:
        return group.all_gather_bytes(call, data) if backend.has_channel(group) else frames.all_gather(group, data)
    except PacelineError:
        raise
    except RuntimeError as error:
        raise PeerLostError(
            f"Process {group.rank()} lost the others in {call} at {call_site()}: "
            "one has ended, or did not come within `timeout`."
        ) from error
