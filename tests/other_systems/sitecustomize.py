"""Makes Paceline take this for the system in PRETEND, and takes away what that system lacks."""

import builtins
import fcntl
import mmap
import os
import signal
import sys
from pathlib import Path

from paceline.config import system

NAME = os.environ["PRETEND"]
system.IS_LINUX, system.IS_MACOS, system.IS_WINDOWS = (each == NAME for each in ("musl on Arm", "macOS", "Windows"))
system.HAS_GLIBC = system.IS_X86 = False


def is_paceline(frame):
    while frame.f_globals["__name__"].startswith(("pathlib", "ctypes")):
        frame = frame.f_back
    return frame.f_globals["__name__"].startswith("paceline.")


def refuse(event, arguments):
    if event == "open" and not system.IS_LINUX and not isinstance(arguments[0], int):
        is_linux_only = os.fsdecode(arguments[0]).startswith(("/proc", "/sys"))
        if (is_linux_only or (system.IS_WINDOWS and Path(arguments[0]).is_dir())) and is_paceline(sys._getframe(1)):
            raise FileNotFoundError(arguments[0])
    if event == "ctypes.dlsym" and is_paceline(sys._getframe(1)):
        assert system.IS_LINUX and not arguments[1].startswith("mall"), arguments


def import_unless_posix(name, *arguments, plain=builtins.__import__, **options):
    assert name not in ("fcntl", "resource", "termios") or not is_paceline(sys._getframe(1)), name
    return plain(name, *arguments, **options)


sys.addaudithook(refuse)
if not system.IS_LINUX:
    del os.sched_getaffinity, os.sched_setaffinity, os.posix_fadvise, os.posix_fallocate, mmap.MADV_HUGEPAGE
if system.IS_MACOS:
    fcntl.F_FULLFSYNC = 51
if system.IS_WINDOWS:
    del os.pread, mmap.MADV_WILLNEED, mmap.MADV_DONTNEED
    del signal.SIGUSR1, signal.SIGURG, signal.SIGTSTP, signal.pthread_sigmask
    builtins.__import__ = import_unless_posix
