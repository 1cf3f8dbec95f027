"""Showing that a long task is getting on. One that ends soon shows nothing."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from paceline.config import settings
from paceline.config.kinds import show_bytes
from paceline.config.placement import read_placement

_PATIENCE = 2.0  # seconds
_ON_A_TERMINAL, _IN_A_LOG = 0.2, 10.0


@contextmanager
def showing_progress(title: str, total_bytes: int) -> Iterator[Callable[[int], None]]:
    """Yields what takes the bytes that have been done since. A terminal gets one line that changes."""
    is_shown = not settings.resolve({}).quiet and read_placement().local_rank == 0
    is_terminal, began, done, was_shown = sys.stderr.isatty(), time.monotonic(), 0, False
    due = began + _PATIENCE

    def advance(size: int) -> None:
        nonlocal done, due, was_shown
        done += size
        if is_shown and ((now := time.monotonic()) >= due or (was_shown and size and done == total_bytes)):
            left = (now - began) * (total_bytes - done) / max(done, 1)
            line = f"paceline: {title}, {show_bytes(done)} of {show_bytes(total_bytes)}, {left:.0f} s left"
            print(f"\r{line}\x1b[K" if is_terminal else f"{line}\n", end="", file=sys.stderr, flush=True)
            due, was_shown = now + (_ON_A_TERMINAL if is_terminal else _IN_A_LOG), True

    try:
        yield advance
    finally:
        if was_shown and is_terminal:
            print(file=sys.stderr)
