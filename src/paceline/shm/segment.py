"""A block of memory that the processes of one host share.

The block is an anonymous file, which the others open through `/proc`. It never has a name in `/dev/shm`, so
the kernel frees it with its last user however the job ends, and a container's `/dev/shm` limit does not apply.
"""

import ctypes
import fcntl
import mmap
import os
import secrets
from pathlib import Path

_CLOSE_ON_EXEC = 1


class Segment:
    def __init__(self, descriptor: int, address: str) -> None:
        self._file = os.fdopen(descriptor, "r+b", buffering=0)
        self.address = address
        self.memory = mmap.mmap(descriptor, 0)

    @classmethod
    def create(cls, size: int) -> "Segment":
        token = f"paceline-{secrets.token_hex(16)}"
        # Portable builds of Python, such as uv's, lack `os.memfd_create`.
        descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(token.encode(), _CLOSE_ON_EXEC)
        if descriptor < 0:
            raise OSError(ctypes.get_errno(), "cannot make shared memory")
        os.fchmod(descriptor, 0o600)
        os.posix_fallocate(descriptor, 0, size)  # a shortage is an error now, not SIGBUS later
        return cls(descriptor, f"{token} /proc/{os.getpid()}/fd/{descriptor}")

    @classmethod
    def attach(cls, address: str) -> "Segment":
        """Open another process's segment. That this works is the proof of being on its host."""
        token, path = address.split()
        if token not in str(Path(path).readlink()):
            raise FileNotFoundError(f"{path} is some other file")
        return cls(os.open(path, os.O_RDWR), address)

    def claim(self, seat: int) -> None:
        """Take a lock that the kernel drops when this process ends, and that its children do not inherit."""
        fcntl.lockf(self._file, fcntl.LOCK_EX, 1, seat)

    def is_claimed(self, seat: int) -> bool:
        """Whether another process still holds `seat`."""
        try:
            fcntl.lockf(self._file, fcntl.LOCK_SH | fcntl.LOCK_NB, 1, seat)
        except (BlockingIOError, PermissionError):
            return True
        fcntl.lockf(self._file, fcntl.LOCK_UN, 1, seat)
        return False

    def close(self) -> None:
        """Give up the seat. The mapping goes with the last tensor that views it."""
        self._file.close()
