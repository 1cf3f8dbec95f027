"""Tensors whose memory is a file's, and advice to the kernel on which of their pages to have.

A mapping is private, so a write changes a copy of the page and never the file.
"""

import ctypes
import mmap
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from typing import IO, NamedTuple
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor

from paceline.config.errors import PacelineError
from paceline.config.system import IS_LINUX

_NO_RESERVE = 0x4000  # or a file that is larger than memory could not be mapped
_POPULATE_READ = 22
_PART_BYTES = 16 * 2**20
_OFFLOADED = "_paceline_is_offloaded"
_PRESENT, _SWAPPED, _OF_FILE = 1 << 63, 1 << 62, 1 << 61

_open: WeakSet["Mapping"] = WeakSet()


class Mapping(mmap.mmap):
    """It lives as long as any of its tensors."""

    name: str
    address: int
    file: IO[bytes]
    _stamp: tuple[int, int]

    def __new__(cls, file: IO[bytes], name: str) -> "Mapping":
        private = {"flags": mmap.MAP_PRIVATE | _NO_RESERVE} if IS_LINUX else {"access": mmap.ACCESS_COPY}
        self = super().__new__(cls, file.fileno(), 0, **private)  # type: ignore[arg-type]
        self.name, self.file = name, os.fdopen(os.dup(file.fileno()), "rb")
        self.address = np.frombuffer(self, np.uint8).ctypes.data
        self.accept_changes()
        _open.add(self)
        return self

    def __del__(self) -> None:
        self.file.close()

    def tensor(self, offset: int, dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int] | None) -> Tensor:
        """Each has a storage of its own, so that saving one does not save the whole file."""
        like = torch.empty(tuple(shape), dtype=dtype, device="meta")
        like = like if strides is None else like.as_strided(shape, strides)
        if not like.numel():
            return torch.empty_like(like, device="cpu")
        flat = torch.frombuffer(self, dtype=dtype, count=extent(like), offset=offset)
        return flat.as_strided(like.shape, like.stride()).detach()

    def accept_changes(self) -> None:
        self._stamp = self._present_stamp()

    def require_unchanged(self) -> None:
        if self._present_stamp() != self._stamp:
            raise PacelineError(
                f"{self.name} has been overwritten, and the model's weights are read from it. Load the model again."
            )

    def _present_stamp(self) -> tuple[int, int]:
        status = os.fstat(self.file.fileno())
        return status.st_size, status.st_mtime_ns


class Pages(NamedTuple):
    mapping: Mapping
    start: int
    length: int

    def read(self) -> None:
        """Returns when they are in memory. Other threads go on meanwhile."""
        if not IS_LINUX:  # where the system reads ahead as it sees fit
            return
        for advice in (mmap.MADV_HUGEPAGE, mmap.MADV_SEQUENTIAL):  # for reads of 2 MiB
            _advise(self, advice)
        if _advise(self, _POPULATE_READ):  # which Linux has from 5.14
            _advise(self, mmap.MADV_WILLNEED)

    def release(self, from_cache: bool = False) -> None:
        """Take them out of this process's memory, unless it has written to any. No thread may be doing so now."""
        if IS_LINUX and self._are_unwritten():
            _advise(self, mmap.MADV_DONTNEED)
            if from_cache:
                os.posix_fadvise(self.mapping.file.fileno(), self.start, self.length, os.POSIX_FADV_DONTNEED)

    def _are_unwritten(self) -> bool:
        """Only the kernel knows, since a write through `.data` or NumPy leaves no trace on a tensor."""
        first, count = (self.mapping.address + self.start) // mmap.PAGESIZE, self.length // mmap.PAGESIZE
        with suppress(OSError), open("/proc/self/pagemap", "rb", buffering=0) as file:  # noqa: PTH123
            flags = np.frombuffer(os.pread(file.fileno(), 8 * count, 8 * first), np.uint64)
            return (
                len(flags) == count and not (((flags & (_PRESENT | _SWAPPED)) != 0) & ((flags & _OF_FILE) == 0)).any()
            )
        return False


def extent(tensor: Tensor) -> int:
    """From its first element to its last."""
    return 1 + sum((length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride(), strict=True))


def pages_of(tensor: Tensor) -> Pages | None:
    """None if the tensor is not mapped."""
    if (
        not _open
        or type(tensor) not in (Tensor, torch.nn.Parameter)
        or not tensor.is_cpu
        or tensor.layout != torch.strided
    ):
        return None
    for mapping in _open:
        if 0 <= (offset := tensor.data_ptr() - mapping.address) < len(mapping):
            start, end = offset - offset % mmap.PAGESIZE, offset + extent(tensor) * tensor.itemsize
            return Pages(mapping, start, end - start + -end % mmap.PAGESIZE)
    return None


def release(tensor: Tensor) -> None:
    if pages := pages_of(tensor):
        pages.release()


def in_parts(tensor: Tensor) -> Iterator[Tensor]:
    """Along its first dimension. Each is released when the next is asked for."""
    rows = max(_PART_BYTES * len(tensor) // max(tensor.nbytes, 1), 1) if tensor.dim() else 0
    for part in tensor.split(rows) if rows else [tensor]:
        yield part
        release(part)


def are_equal(first: Tensor, second: Tensor) -> bool:
    """Without having much of either in memory."""
    is_alike = (first.shape, first.dtype) == (second.shape, second.dtype)
    return is_alike and all(torch.equal(*pair) for pair in zip(in_parts(first), in_parts(second), strict=True))


def mark_as_offloaded(parameter: Tensor) -> None:
    setattr(parameter, _OFFLOADED, True)


def is_left_alone(parameter: Tensor) -> bool:
    """A frozen weight that is offloaded is never read or written whole, which would bring it into memory."""
    return not parameter.requires_grad and hasattr(parameter, _OFFLOADED)


def _advise(pages: Pages, advice: int) -> int:
    """Through C, since `mmap.madvise` holds the interpreter's lock."""
    address, length = ctypes.c_void_p(pages.mapping.address + pages.start), ctypes.c_size_t(pages.length)
    return int(_libc().madvise(address, length, advice))


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)
