"""What a process tells the launcher that started it, if there is one."""

import os
from typing import Any

from paceline.runtime.links import Link

_links: dict[int, Link] = {}  # by process id, so that a forked child has none


def attach(link: Link) -> None:
    _links[os.getpid()] = link


def is_attached() -> bool:
    return os.getpid() in _links


def tell(kind: str, **fields: Any) -> None:
    if is_attached():
        _links[os.getpid()].send(kind, **fields)
