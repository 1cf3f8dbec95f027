"""The one place where environment variables are read, and what a launcher puts in them."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from paceline.config.kinds import INDEX
from paceline.config.system import LOOPBACK_INTERFACE

_HANDED_DOWN = "PACELINE_LAUNCH_SETTINGS"
_CPU_INTERFACES = ("GLOO_SOCKET_IFNAME", "TP_SOCKET_IFNAME")  # TP is TensorPipe, under torch.distributed.rpc

LOOPBACK_ONLY = (
    dict.fromkeys((*_CPU_INTERFACES, "NCCL_SOCKET_IFNAME"), LOOPBACK_INTERFACE) if LOOPBACK_INTERFACE else {}
)
"""With these, new process groups listen on no outside address."""


def read_variable(name: str) -> str | None:
    return os.environ.get(name) or None


def read_number(name: str, default: int) -> int:
    number: int = INDEX.read(read_variable(name) or default, name)
    return number


def read_all() -> dict[str, str]:
    return dict(os.environ)


def hand_down(file: Mapping[str, Any], flags: Mapping[str, Any]) -> dict[str, str]:
    """Pass the launcher's settings to its workers, in two layers, since the environment comes between them."""
    return {_HANDED_DOWN: json.dumps([file, flags])}


def read_handed_down() -> list[dict[str, Any]]:
    layers: list[dict[str, Any]] = json.loads(read_variable(_HANDED_DOWN) or "[{}, {}]")
    return layers


def on_interface(interface: str | None) -> dict[str, str]:
    """Left alone, gloo offers whatever the host's name resolves to, which is often a loopback address."""
    return {name: interface for name in _CPU_INTERFACES if interface and not read_variable(name)}


def for_job(size: int, local_size: int, address: str, port: int, restarts: int = 0) -> dict[str, str]:
    """The variables, under torchrun's names, for the workers of a launcher that serves their store."""
    return {
        "WORLD_SIZE": str(size),
        "LOCAL_WORLD_SIZE": str(local_size),
        "MASTER_ADDR": address,
        "MASTER_PORT": str(port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "TORCHELASTIC_RESTART_COUNT": str(restarts),
    }


def for_process(rank: int, local_rank: int) -> dict[str, str]:
    return {"RANK": str(rank), "ROLE_RANK": str(rank), "LOCAL_RANK": str(local_rank)}


def update(variables: Mapping[str, str]) -> None:
    os.environ.update(variables)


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
