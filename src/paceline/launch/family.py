"""A process's descendants, and what the kernel does to them."""

import ctypes
import re
import signal
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil

from paceline.config.system import IS_LINUX

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_TIDYING_SECONDS = 1.0
_LONGEST_SWEEP = 10.0  # a process that is stuck in a driver cannot be killed
_RECENT_SECONDS = 30.0  # a large process takes a while to die


def adopt_orphans() -> None:
    """Become the parent of any descendant that loses its own, so that none can slip away."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def die_with_parent() -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def children() -> set[int]:
    return {each.pid for each in psutil.Process().children()}


def signal_descendants(number: int) -> bool:
    """Return whether there were any."""
    found = False
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if process.status() != psutil.STATUS_ZOMBIE:
                process.send_signal(number)
                found = True
    return found


def end_descendants() -> None:
    """SIGTERM comes first for multiprocessing's resource tracker, which outlasts it to tidy up after the others."""
    if signal_descendants(signal.SIGTERM):
        _repeat(lambda: signal_descendants(0), _TIDYING_SECONDS)
        _repeat(lambda: signal_descendants(signal.SIGKILL), _LONGEST_SWEEP)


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


def _repeat(goes_on: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while goes_on() and time.monotonic() < deadline:
        time.sleep(0.02)


def _prctl(option: int, value: int) -> None:
    if IS_LINUX:
        ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))
