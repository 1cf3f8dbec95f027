"""POSIX semaphores that live inside shared memory. Unlike plain flags, they order memory on every CPU."""

import ctypes
import mmap
import os
import time
from functools import partial

SIZE = 64  # a cache line, and more than any sem_t
_SPIN_SECONDS = 0.002  # waking a sleeper costs far more than a short wait


class Semaphore:
    def __init__(self, memory: mmap.mmap, offset: int) -> None:
        self._pointer = ctypes.byref(ctypes.c_char.from_buffer(memory, offset))
        # PyDLL keeps the GIL, which makes the calls that never block cheaper.
        instant, self._blocking = ctypes.PyDLL(None), ctypes.CDLL(None)
        self.post = partial(instant.sem_post, self._pointer)
        self._try = partial(instant.sem_trywait, self._pointer)

    def initialise(self) -> None:
        if self._blocking.sem_init(self._pointer, 1, 0):
            raise OSError("this system has no semaphores between processes")

    def take_soon(self) -> bool:
        """Take a token if one comes within moments, giving way to any other process that wants the core."""
        if self._try() == 0:
            return True
        deadline = time.monotonic() + _SPIN_SECONDS
        while self._try():
            if time.monotonic() > deadline:
                return False
            os.sched_yield()
        return True

    def take_within(self, seconds: float) -> bool:
        whole, fraction = divmod(time.time() + seconds, 1)
        deadline = (ctypes.c_long * 2)(int(whole), int(fraction * 1e9))
        return bool(self._blocking.sem_timedwait(self._pointer, deadline) == 0)
