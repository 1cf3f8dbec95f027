"""Failing a process that is already on its way out, where Python no longer lets the status be set."""

import ctypes
import os
import sys


def force_failure() -> None:
    if sys.platform != "linux":
        sys.stdout.flush()
        os._exit(1)
    # C's exit handlers run after Python has flushed and closed the script's files.
    libc = ctypes.CDLL(None)
    libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None)
