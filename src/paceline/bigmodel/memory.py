"""How much memory there is, and how much of it weights may take."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import torch

from paceline.bigmodel.planning import Device, computing_devices
from paceline.config import kinds, settings
from paceline.config.errors import PacelineError
from paceline.config.placement import read_placement
from paceline.runtime.devices import choose_device

_CGROUPS = Path("/sys/fs/cgroup")
# For each version: the controller's name, its limit, its use, and the prefix of the cache's lines in its statistics.
_VERSIONS = (
    ("", "memory.max", "memory.current", ""),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)
_FOR_ACTIVATIONS = 10  # a tenth


def free_host_memory() -> int:
    """Within the limits of any container. The kernel's cache of files counts as free."""
    return min(psutil.virtual_memory().available, *_free_in_cgroups(), 2**63)


def read_budgets(max_memory: Any) -> dict[Device, int]:
    """Accelerators by number, and then the CPU. Without `max_memory`, what is free on each."""
    if max_memory is None:
        return _free_on_accelerators() | {"cpu": free_host_memory()}
    if not isinstance(max_memory, Mapping) or not max_memory:
        raise PacelineError(f"max_memory is {max_memory!r}, but must be such as {{0: '10GB', 'cpu': '30GB'}}.")
    budgets = {
        name_device(key, "max_memory"): 0 if size in (0, "0") else kinds.BYTES.read(size, f"max_memory[{key!r}]")
        for key, size in max_memory.items()
    }
    return dict(sorted(budgets.items(), key=lambda each: (each[0] == "disk", each[0] == "cpu", f"{each[0]:>9}")))


def for_weights(budgets: Mapping[Device, int], activation_memory: Any) -> dict[Device, int]:
    """Less room for activations on each device that computes."""
    given = (
        None
        if activation_memory is None
        else activation_memory and kinds.BYTES.read(activation_memory, "activation_memory")
    )
    computing = computing_devices(budgets)
    room = {device: budgets.get(device, 0) // _FOR_ACTIVATIONS if given is None else given for device in computing}
    return {device: size - room.get(device, 0) for device, size in budgets.items()}


def name_device(value: Any, what: str) -> Device:
    """The one spelling that a device has in a map: an accelerator's number, or else a word."""
    if isinstance(value, int) or str(value).isdecimal():
        return int(kinds.INDEX.read(value, f"A device in {what}"))
    if (name := kinds.word(value)) == "disk":
        return name
    try:
        device = torch.device(name)
    except RuntimeError:
        raise PacelineError(f"{what} has the device {value!r}. Use a GPU's number, 'cpu' or 'disk'.") from None
    return device.type if device.type in ("cpu", "mps", "meta") else device.index or 0


def torch_device(device: Device) -> torch.device:
    """`device` is not the disk."""
    if isinstance(device, str):
        return torch.device(device)
    if device >= (count := torch.accelerator.device_count()):
        raise PacelineError(f"The device map uses GPU {device}, but this machine has {count}.")
    return torch.device(device)


def execution_device(value: Any) -> torch.device:
    """By default, this process's accelerator if it has one."""
    if value is None:
        return choose_device(read_placement(), settings.resolve({}).cpu)
    if (name := name_device(value, "The execution device")) == "disk":
        raise PacelineError("A model cannot run on the disk. Give a GPU's number, or 'cpu'.")
    return torch_device(name)


def _free_on_accelerators() -> dict[Device, int]:
    """One of several processes on a machine takes only its own."""
    kind, placement = torch.accelerator.current_accelerator(check_available=True), read_placement()
    if kind is None or settings.resolve({}).cpu or not hasattr(module := torch.get_device_module(kind), "mem_get_info"):
        return {}
    count = torch.accelerator.device_count()
    numbers = [placement.local_rank % count] if placement.local_size > 1 else range(count)
    return {number: module.mem_get_info(number)[0] for number in numbers}


def _free_in_cgroups() -> Iterator[int]:
    own: dict[str, str] = {}
    with suppress(OSError):
        own = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    for controller, limit, use, prefix in _VERSIONS:
        path = Path(own.get(controller, "/").lstrip("/"))
        for folder in (_CGROUPS / controller / each for each in (path, *path.parents)):
            with suppress(OSError, ValueError, KeyError):  # no such group, or a limit of "max"
                statistics = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                cache = sum(int(statistics[f"{prefix}{each}_file"]) for each in ("active", "inactive"))
                yield int((folder / limit).read_text()) - int((folder / use).read_text()) + cache
