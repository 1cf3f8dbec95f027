"""Making local files durable and locking their folders, as far as each system can."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from paceline.config.system import IS_MACOS, IS_WINDOWS

if not IS_WINDOWS:
    import fcntl


def sync_open(descriptor: int) -> None:
    os.fsync(descriptor)
    if IS_MACOS:  # whose fsync stops at the drive's cache
        with suppress(OSError):  # a file system that cannot do more
            fcntl.fcntl(descriptor, vars(fcntl)["F_FULLFSYNC"])


def sync(path: Path) -> None:
    """A file's content, or a folder's list of names. Windows cannot open a folder, and syncs only what it may write."""
    if not (IS_WINDOWS and path.is_dir()):
        with _opened(path, os.O_RDWR if IS_WINDOWS else os.O_RDONLY) as descriptor:
            sync_open(descriptor)


@contextmanager
def locked(folder: Path, is_exclusive: bool) -> Iterator[None]:
    if IS_WINDOWS:
        yield
        return
    with _opened(folder, os.O_RDONLY) as descriptor:
        try:
            with suppress(OSError):  # a file system without locks
                fcntl.flock(descriptor, fcntl.LOCK_EX if is_exclusive else fcntl.LOCK_SH)
            yield
        finally:
            with suppress(OSError):  # a loader's workers may have inherited it
                fcntl.flock(descriptor, fcntl.LOCK_UN)


@contextmanager
def _opened(path: Path, flags: int) -> Iterator[int]:
    descriptor = os.open(path, flags)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
