"""Which CPU cores this job may use."""

import math
import os
from pathlib import Path

from paceline.config.system import IS_LINUX


def own_cpus() -> list[int]:
    return sorted(os.sched_getaffinity(0) if IS_LINUX else range(os.cpu_count() or 1))


def allowed_cores() -> list[list[int]]:
    """The physical cores that this process may run on, each as a list of its logical CPUs."""
    cores: dict[str, list[int]] = {}
    for cpu in own_cpus():
        siblings = _read(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        cores.setdefault(siblings or str(cpu), []).append(cpu)
    return list(cores.values())


def usable_core_count() -> int:
    """The allowed cores, or fewer where a container's quota pays for fewer."""
    count = len(allowed_cores())
    match _read("/sys/fs/cgroup/cpu.max").split():
        case [quota, period] if quota != "max":
            return min(count, math.ceil(int(quota) / int(period)))
    return count


def _read(path: str) -> str:
    try:
        return Path(path).read_text()
    except OSError:
        return ""
