"""Choosing this process's device."""

import torch
import torch.distributed as dist

from paceline.config.errors import PacelineError
from paceline.config.placement import Placement


def accelerator_count() -> int:
    return torch.accelerator.device_count() if torch.accelerator.is_available() else 0


def can_communicate(device: torch.device) -> bool:
    """Whether torch has a collective library for tensors on this device."""
    name = dist.Backend.default_device_backend_map.get(device.type)
    return device.type == "cpu" or (name not in (None, "gloo", "fake") and dist.is_backend_available(str(name)))


def choose_device(placement: Placement, cpu: bool) -> torch.device:
    kind = None if cpu else torch.accelerator.current_accelerator(check_available=True)
    if kind is None:
        return torch.device("cpu")
    if placement.size > 1 and not can_communicate(kind):
        raise PacelineError(f"{kind.type} cannot run several processes. Use one, or pass --cpu.")
    if placement.scheduler and accelerator_count() == 1:
        return torch.device(kind.type, 0)  # the scheduler shows each task its own, as with --gpus-per-task
    if placement.local_size > accelerator_count():
        raise PacelineError(
            f"{placement.local_size} processes on this machine need as many {kind.type} devices, "
            f"but {accelerator_count()} can be seen. Start fewer processes, or pass --cpu."
        )
    if placement.size > 1:
        torch.accelerator.set_device_index(placement.local_rank)
    return torch.device(kind.type, torch.accelerator.current_device_index())
