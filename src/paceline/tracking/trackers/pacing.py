"""Keeping work that grows with the run, such as uploading its whole log, to a small share of the time."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

BETWEEN_UPLOADS = 10.0  # seconds
_REST_FOR_EACH_SECOND = 50


class Pace:
    def __init__(self, least_rest: float = 0.0) -> None:
        self._least_rest, self._due = least_rest, 0.0

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._due

    @contextmanager
    def working(self) -> Iterator[None]:
        began = time.monotonic()
        try:
            yield
        finally:
            self._due = time.monotonic() + max(self._least_rest, (time.monotonic() - began) * _REST_FOR_EACH_SECOND)
