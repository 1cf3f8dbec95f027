"""Sparing a save or a load the two costs that would outweigh its copying: page faults and garbage collection."""

import ctypes
import gc
import mmap
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor

_HUGE_PAGE_BYTES = 2**21


def in_huge_pages(empty: Tensor) -> Tensor:
    """The first write to new memory is five times faster in huge pages."""
    if sys.platform == "linux" and empty.is_cpu and empty.nbytes >= _HUGE_PAGE_BYTES:
        before = empty.data_ptr() % mmap.PAGESIZE
        start, length = ctypes.c_void_p(empty.data_ptr() - before), ctypes.c_size_t(before + empty.nbytes)
        ctypes.CDLL(None).madvise(start, length, mmap.MADV_HUGEPAGE)
    return empty


@contextmanager
def without_collections() -> Iterator[None]:
    """Describing many tensors makes enough objects to start full collections, which would find nothing."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
