"""The one place that asks which system this is. Whatever only one kind has is chosen by these."""

import platform
import sys

from paceline.config.errors import PacelineError

IS_LINUX, IS_MACOS, IS_WINDOWS = (sys.platform == name for name in ("linux", "darwin", "win32"))
HAS_GLIBC = IS_LINUX and platform.libc_ver()[0] == "glibc"
IS_X86 = platform.machine().lower() in ("x86_64", "amd64")
LOOPBACK_INTERFACE = "lo" if IS_LINUX else "lo0" if IS_MACOS else None


def require_posix(what: str) -> None:
    if IS_WINDOWS:
        raise PacelineError(f"{what} needs Linux, macOS or WSL. On Windows, start the script with python or torchrun.")
