"""Choosing this process's device."""

import socket
from collections.abc import Iterable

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
    if placement.size > 1:  # a scheduler may show each task only its own, as with --gpus-per-task
        torch.accelerator.set_device_index(placement.local_rank % accelerator_count())
    return torch.device(kind.type, torch.accelerator.current_device_index())


def identify(device: torch.device) -> str:
    """Equal for processes of one host that have the same device, whatever number each knows it by."""
    properties = getattr(torch.get_device_module(device), "get_device_properties", lambda _: None)(device)
    return f"{device.type} {getattr(properties, 'uuid', device.index)} on {socket.gethostname()}"


def synchronize(tensors: Iterable[torch.Tensor]) -> None:
    """Wait for all work on their devices."""
    for device in {each.device for each in tensors if not (each.is_cpu or each.is_meta)}:
        torch.accelerator.synchronize(device)
