"""Running a script's prologue, and checking that the process is still fit to fork."""

import gc
import os
import sys
import warnings
from contextlib import suppress
from importlib.machinery import PathFinder
from pathlib import Path

from paceline.config import environment


def preload(statements: list[str], folder: str) -> bool:
    """Return whether a fork of this process is as good as a new one for a script in `folder`."""
    variables, files = environment.read_all(), _open_files()
    set_early: set[str] = set()
    gc.disable()  # a fifth of the import's time would go on searching for garbage
    try:
        for statement in statements:
            before = environment.read_all()
            exec(statement, {"os": os})
            if statement.startswith("os."):
                set_early |= {name for name, value in environment.read_all().items() if before.get(name) != value}
    except Exception:  # which each process will raise for itself, in the right place
        is_fit = False
    else:
        is_fit = _open_files() <= files and _is_single_threaded() and not _hides_modules(folder)
    gc.freeze()  # the collector would copy every page that it looks at
    gc.enable()
    # The script sets its variables again, each in its place among the imports that are left to it.
    kept = {name: value for name, value in environment.read_all().items() if is_fit and name not in set_early}
    environment.replace_all(variables | kept)
    return is_fit


def part_ways() -> None:
    """Draw new seeds in a forked process, as it would have while importing. Python's own `random` does so itself."""
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
    if random := sys.modules.get("numpy.random"):
        random.seed()


def _open_files() -> set[str]:
    """A driver that has been started holds its device open."""
    targets = set()
    for descriptor in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            targets.add(str(descriptor.readlink()))
    return {target for target in targets if target.startswith(("/dev/", "socket:"))} - {"/dev/null", "/dev/urandom"}


def _is_single_threaded() -> bool:
    """Counted after a trial fork, since a pool that can survive one, such as OpenBLAS's, stops its threads for it."""
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        if _thread_count() > 1:
            if (pid := os.fork()) == 0:
                os._exit(0)
            os.waitpid(pid, 0)
    return _thread_count() == 1


def _thread_count() -> int:
    return len(list(Path("/proc/self/task").iterdir()))


def _hides_modules(folder: str) -> bool:
    """Whether the script has a module of its own, such as `secrets.py`, under a name that is now taken."""
    specs = (
        PathFinder.find_spec(name, [folder]) for name in list(sys.modules) if "." not in name and name != "__main__"
    )
    return any(spec and spec.origin not in (None, getattr(sys.modules[spec.name], "__file__", None)) for spec in specs)
