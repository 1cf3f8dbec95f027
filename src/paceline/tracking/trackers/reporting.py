"""Telling the user what a tracker could not do, without ending the training."""

import sys
import time
from collections.abc import Mapping
from typing import Any

_SLOW_FAILURE = 1.0  # seconds
_REST_FOR_EACH_SECOND = 20


def report(message: str) -> None:
    """Not a warning, since a filter may turn those into errors."""
    print(f"paceline: {message}", file=sys.stderr, flush=True)


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip().rstrip('.')}"


class Guarded:
    """A started tracker, whose failures are reported once for each kind."""

    def __init__(self, name: str, tracker: Any) -> None:
        self.name, self.tracker = name, tracker
        self._reported: set[tuple[str, type]] = set()
        self._lost, self._rests_until = 0, 0.0
        self._has_tried_to_open = False

    def call(self, method: str, *args: Any) -> Any:
        """Call it if the tracker has it."""
        try:
            return getattr(self.tracker, method)(*args) if hasattr(self.tracker, method) else None
        except Exception as error:
            self._report(method, error)
            return None

    def open(self) -> None:
        """Try once to open a built-in tracker's run. Its `log` tries again."""
        if not self._has_tried_to_open:
            self._has_tried_to_open = True
            self.call("open")

    def log(self, values: Mapping[str, Any], step: int | None, options: Mapping[str, Any]) -> None:
        began = time.monotonic()
        if began < self._rests_until:
            self._lost += 1
            return
        try:
            self.tracker.log(values, step=step, **options)
        except Exception as error:
            self._lost += 1
            self._report("log", error)
            # A client that waits for a dead server at every step would all but end the training.
            if (spent := time.monotonic() - began) > _SLOW_FAILURE:
                self._rests_until = time.monotonic() + spent * _REST_FOR_EACH_SECOND

    def finish(self) -> None:
        self.call("finish")
        if self._lost:
            report(f"The {self.name} tracker missed {self._lost} of the calls to log.")

    def _report(self, method: str, error: Exception) -> None:
        if (method, type(error)) not in self._reported:
            self._reported.add((method, type(error)))
            report(f"The {self.name} tracker failed in {method}, and training goes on. {describe(error)}.")
