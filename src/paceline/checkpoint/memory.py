"""Sparing a save or a load the two costs that would outweigh its copying: page faults and garbage collection."""

import ctypes
import gc
import mmap
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from paceline.config.system import IS_LINUX

_POPULATE_WRITE = 23
_FOR_ALL_DEVICES = 1
_CHUNK_BYTES = 2**22
_SMALL_PAGE_SECONDS_A_BYTE = 2.5e-10
_TRIAL_SECONDS = 0.01
LEAST_BYTES = 2**20


class Pages:
    """Gets the pages of new memory in bulk, and as huge pages for as long as that has saved time.

    They are five times faster at best, but far slower where the kernel must first compact memory, or a virtual
    machine must ask its host for it.
    """

    def __init__(self) -> None:
        self._seconds_gained = _TRIAL_SECONDS

    def under(self, empty: Tensor) -> Tensor:
        if IS_LINUX and empty.is_cpu and empty.nbytes >= LEAST_BYTES:
            first, end = empty.data_ptr(), empty.data_ptr() + empty.nbytes
            for chunk in range(first - first % _CHUNK_BYTES, end, _CHUNK_BYTES):
                start = max(chunk, first - first % mmap.PAGESIZE)
                self._populate(start, min(chunk + _CHUNK_BYTES, end) - start)
        return empty

    def _populate(self, start: int, length: int) -> None:
        advise = partial(ctypes.CDLL(None).madvise, ctypes.c_void_p(start), ctypes.c_size_t(length))
        began, tries_huge = time.thread_time(), self._seconds_gained > 0
        if tries_huge:
            advise(mmap.MADV_HUGEPAGE)
        advise(_POPULATE_WRITE)  # before Linux 5.14 it is refused, and pages come one by one
        if tries_huge:
            self._seconds_gained += length * _SMALL_PAGE_SECONDS_A_BYTE - (time.thread_time() - began)


@contextmanager
def pinned(buffer: Tensor) -> Iterator[None]:
    """torch's own pinned memory is rounded up to a power of two, and never given back."""
    cuda: Any = torch.cuda.cudart()
    torch.cuda.check_error(cuda.cudaHostRegister(buffer.data_ptr(), buffer.nbytes, _FOR_ALL_DEVICES))
    try:
        yield
    finally:
        cuda.cudaHostUnregister(buffer.data_ptr())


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
