"""Keeping hold of a process's descendants, and ending them."""

import ctypes
import signal
import time
from collections.abc import Callable
from contextlib import suppress

import psutil

from paceline.config.system import IS_LINUX

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_TIDYING_SECONDS = 1.0
_LONGEST_SWEEP = 10.0  # a process that is stuck in a driver cannot be killed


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


def _repeat(goes_on: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while goes_on() and time.monotonic() < deadline:
        time.sleep(0.02)


def _prctl(option: int, value: int) -> None:
    if IS_LINUX:
        ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))
