"""The one place where environment variables are read, and what a launcher puts in them."""

import json
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

from paceline.config.errors import PacelineError

_FLAGS = "PACELINE_LAUNCH_FLAGS"
_LOOPBACK = {"linux": "lo", "darwin": "lo0"}.get(sys.platform)
_LOOPBACK_ONLY = dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), _LOOPBACK) if _LOOPBACK else {}


@dataclass(frozen=True)
class Placement:
    """Where this process stands in its job."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    restarts: int = 0


def read_placement() -> Placement:
    """Read the variables that `paceline launch` and `torchrun` set. With none, the process is alone."""
    size = _whole_number("WORLD_SIZE", 1)
    if size == 1:
        return Placement()
    missing = [name for name in ("RANK", "MASTER_ADDR", "MASTER_PORT") if name not in os.environ]
    if missing:
        raise PacelineError(
            f"WORLD_SIZE is {size}, but {', '.join(missing)} is not set. "
            "Start the script with `paceline launch`, or unset WORLD_SIZE to run one process."
        )
    rank = _whole_number("RANK", 0)
    if rank >= size:
        raise PacelineError(f"RANK is {rank} and WORLD_SIZE is {size}. RANK must be the smaller.")
    return Placement(
        rank,
        size,
        _whole_number("LOCAL_RANK", rank),
        _whole_number("LOCAL_WORLD_SIZE", size),
        _whole_number("TORCHELASTIC_RESTART_COUNT", 0),
    )


def read_variable(name: str) -> str | None:
    return os.environ.get(name) or None


def read_flags() -> dict[str, Any]:
    """The settings that were given to `paceline launch` as flags."""
    flags: dict[str, Any] = json.loads(os.environ.get(_FLAGS, "{}"))
    return flags


def for_local_workers(flags: Mapping[str, Any], threads: int) -> dict[str, str]:
    """The variables that a one-machine launcher adds for its workers."""
    return {
        _FLAGS: json.dumps(flags),
        "OMP_NUM_THREADS": read_variable("OMP_NUM_THREADS") or str(threads),
        **_LOOPBACK_ONLY,
    }


def for_test_workers(size: int, host: str, port: int) -> dict[str, str]:
    """All variables for a worker that joins the store at `host`, but for its rank."""
    return {
        **os.environ,
        **for_local_workers({}, threads=1),
        "WORLD_SIZE": str(size),
        "LOCAL_WORLD_SIZE": str(size),
        "MASTER_ADDR": host,
        "MASTER_PORT": str(port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "TORCHELASTIC_RESTART_COUNT": "0",
    }


def replace_all(variables: Mapping[str, str]) -> None:
    os.environ.clear()
    os.environ.update(variables)


@contextmanager
def patched(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def loopback_only() -> AbstractContextManager[None]:
    """A context in which new process groups listen on no outside address."""
    return patched(_LOOPBACK_ONLY)


def _whole_number(name: str, default: int) -> int:
    text = (read_variable(name) or str(default)).strip()
    if not text.isdecimal():
        raise PacelineError(f"{name} is {text!r}. Set it to a whole number, or unset it.")
    return int(text)
