"""Keeping freed memory, so that a step in the steady state takes no page faults."""

import ctypes

from paceline.config.system import HAS_GLIBC

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def keep_freed_memory() -> None:
    """glibc returns each large block to the kernel, and the next step pays to fault it in again."""
    if HAS_GLIBC:
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)


def return_freed_memory() -> None:
    """For work that is done once. glibc often cannot reuse an aligned block for the next of its size."""
    if HAS_GLIBC:
        ctypes.CDLL(None).malloc_trim(0)
