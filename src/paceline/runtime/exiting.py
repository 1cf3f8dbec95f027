"""Doing things while the interpreter shuts down."""

import ctypes
import os
import sys
import threading
from collections.abc import Callable

from paceline.config import internals
from paceline.config.system import IS_LINUX


def is_exiting() -> bool:
    return not threading.main_thread().is_alive()


def last_error() -> BaseException | None:
    """The one that Python, or the launcher, has printed."""
    return getattr(sys, "last_value", None)


def has_crashed() -> bool:
    return is_exiting() and last_error() is not None


def before_exit(callback: Callable[[], object]) -> None:
    """Call it while thread pools still take work and child processes still live. Not in a forked child."""
    pid = os.getpid()
    if not is_exiting():
        internals.before_threads_are_joined(lambda: os.getpid() == pid and callback())


def force_failure() -> None:
    """End with status 1, at a point where Python no longer lets the status be set."""
    if not IS_LINUX:
        sys.stdout.flush()
        os._exit(1)
    # C's exit handlers run after Python has flushed and closed the script's files.
    libc = ctypes.CDLL(None)
    libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None)
