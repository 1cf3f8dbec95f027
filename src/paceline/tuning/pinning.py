"""Giving each process of a job its own cores, so that its caches stay warm."""

import os
import socket
import warnings
from contextlib import ExitStack, suppress
from pathlib import Path

import torch

from paceline.config.errors import PacelineError
from paceline.config.settings import Config
from paceline.config.system import IS_LINUX
from paceline.runtime import children
from paceline.runtime.cores import allowed_cores, usable_core_count
from paceline.runtime.world import World
from paceline.tuning.allocator import keep_freed_memory


def tune_process(world: World, device: torch.device, config: Config) -> None:
    if config.tune and device.type == "cpu":
        keep_freed_memory()
        pin(world)
    if config.enable_cpu_affinity and device.type != "cpu":
        pin_near(world, device)


def pin(world: World) -> None:
    """Pin every process of the job, or none: a job that cannot have its cores to itself is better left to move."""
    if not IS_LINUX or world.has_tried_pinning:
        return
    world.has_tried_pinning = True
    placement, cores = world.placement, allowed_cores()
    each = len(cores) // placement.local_size
    own = cores[placement.local_rank * each :][:each]
    cpus = {cpu for core in own for cpu in core}
    with ExitStack() as claims:
        fits = torch.get_num_threads() <= len(cpus) and usable_core_count() == len(cores)
        claimed = placement.local_size > 1 and fits and all(_claim(cpu, claims) for cpu in cpus)
        if all(world.exchange("Accelerator()", claimed)):
            before = os.sched_getaffinity(0)
            _set_affinity(cpus)
            claims.callback(_set_affinity, before)
            claims.callback(children.stop_calling, "unpin")
            undo = world.cleanup.enter_context(claims.pop_all())
            # Loader workers are there to run beside the trainer, so they get all of the job's cores back.
            os.register_at_fork(after_in_child=undo.close)
            children.call_in_each("unpin", os.sched_setaffinity, 0, before)
            fitting = "|".join(map(str, range(1, len(before) + 1)))  # torch counts only this process's cores
            warnings.filterwarnings("ignore", f"This DataLoader will create ({fitting}) worker", UserWarning)


def pin_near(world: World, device: torch.device) -> None:
    """Keep this process, and its loader workers, on the cores that share a memory node with its GPU."""
    try:
        card = torch.get_device_module(device).get_device_properties(device)
        slot = f"{card.pci_domain_id:04x}:{card.pci_bus_id:02x}:{card.pci_device_id:02x}.0"
        mask = int(Path("/sys/bus/pci/devices", slot, "local_cpus").read_text().replace(",", ""), 16)
    except (AttributeError, OSError) as error:
        raise PacelineError(f"enable_cpu_affinity is on, but the cores near {device} are unknown: {error}") from None
    before = os.sched_getaffinity(0)
    _set_affinity({cpu for cpu in before if mask >> cpu & 1} or before)
    world.cleanup.callback(_set_affinity, before)


def _claim(cpu: int, claims: ExitStack) -> bool:
    """Bind an abstract socket name: only one process can, and the kernel frees it when that one ends."""
    claim = claims.enter_context(socket.socket(socket.AF_UNIX))
    try:
        claim.bind(f"\0paceline-cpu-{cpu}")
    except OSError:
        return False
    return True


def _set_affinity(cpus: set[int]) -> None:
    for thread in Path("/proc/self/task").iterdir():
        with suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread.name), cpus)
