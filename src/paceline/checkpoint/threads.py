"""Working on several files at once, so that the disk syncs one while the next is being copied."""

from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from paceline.runtime.exiting import is_exiting

T = TypeVar("T")

THREADS = 4


def for_each_file(
    work: Callable[[str], T], names: Collection[str], meanwhile: Callable[[], None] | None = None
) -> list[T]:
    """`meanwhile` is work for this thread that may also be left undone."""
    if (len(names) < 2 and meanwhile is None) or is_exiting():  # when pools take no more work
        return list(map(work, names))
    with ThreadPoolExecutor(THREADS) as pool:
        results = pool.map(work, names)
        if meanwhile is not None:
            meanwhile()
        return list(results)
