"""Telling the kernel's kill for lack of memory from any other SIGKILL."""

import re
import time
from collections import deque
from contextlib import suppress
from functools import cache
from pathlib import Path

_RECENT_SECONDS = 30.0  # a large process takes a while to die


class MemoryKills:
    """Whether the kernel has lately killed a process for lack of memory, on this machine or in its container."""

    def __init__(self) -> None:
        self._counts = deque([(time.monotonic(), _count_memory_kills())])

    def sample(self) -> None:
        now = time.monotonic()
        self._counts.append((now, _count_memory_kills()))
        while now - self._counts[0][0] > _RECENT_SECONDS:
            self._counts.popleft()

    def happened(self) -> bool:
        return _count_memory_kills() > self._counts[0][1]


def _count_memory_kills() -> int:
    with suppress(OSError):
        if found := re.search(r"^oom_kill (\d+)", _kill_counter().read_text(), re.MULTILINE):
            return int(found[1])
    return 0


@cache
def _kill_counter() -> Path:
    """That of the job's control group, in either version. The machine's also counts other people's processes."""
    groups = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    own = (
        f"/sys/fs/cgroup/memory{groups.get('memory')}/memory.oom_control",
        f"/sys/fs/cgroup{groups.get('')}/memory.events",
    )
    return next(filter(Path.exists, map(Path, own)), Path("/proc/vmstat"))
