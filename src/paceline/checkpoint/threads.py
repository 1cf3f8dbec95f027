"""Working on several files at once, so that the disk syncs one while the next is being copied."""

from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from paceline.runtime.exiting import is_exiting

T = TypeVar("T")

THREADS = 4


def for_each_file(work: Callable[[str], T], names: Collection[str]) -> list[T]:
    if len(names) < 2 or is_exiting():  # when pools take no more work
        return list(map(work, names))
    with ThreadPoolExecutor(THREADS) as pool:
        return list(pool.map(work, names))
