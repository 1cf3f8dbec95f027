"""Where this process's time goes. Each layer marks its own phases, as in `with clock.data:`."""

import functools
import math
from collections.abc import Callable, Iterator
from threading import get_ident
from time import perf_counter
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

PHASES = ("compute", "data", "optimizer", "communication", "waiting", "checkpoint")
"""One that begins inside another takes over only if it comes later in this list."""
COUNTS = ("steps", "batches", "saves", "loads")


class Clock:
    """It runs only for the thread that has started it, and costs next to nothing until then."""

    def __init__(self) -> None:
        self.data, self.waiting = _Phase(self, "data", hides=True), _Phase(self, "waiting", hides=True)
        self.optimizer, self.communication, self.checkpoint = (
            _Phase(self, name) for name in ("optimizer", "communication", "checkpoint")
        )
        self.loader_workers: int | None = None
        self.start(lambda: None, lambda: False)
        self.thread: int | None = None

    def start(self, on_due: Callable[[], None], is_device_busy: Callable[[], bool]) -> None:
        """`on_due` is called at the first change of phase after the time `due`, and must set the next."""
        self.on_due, self.is_device_busy, self.thread = on_due, is_device_busy, get_ident()
        self.seconds, self.counts = [0.0] * len(PHASES), dict.fromkeys(COUNTS, 0)
        self.open, self.since, self.due = [0], perf_counter(), math.inf

    def loading(self, batches: Iterator[T], workers: int) -> Iterator[T]:
        self.loader_workers = workers
        while True:
            with self.data:
                try:
                    batch = next(batches)
                except StopIteration:
                    return
            self.counts["batches"] += 1
            yield batch

    def charge(self, phase: int) -> None:
        now = perf_counter()
        self.seconds[phase] += now - self.since
        self.since = now
        if now >= self.due:
            self.on_due()


class _Phase:
    def __init__(self, clock: Clock, name: str, hides: bool = False) -> None:
        """If it `hides`, it has cost nothing when the device still has work at its end."""
        self._clock, self._number, self._hides = clock, PHASES.index(name), hides

    def around(self, function: Callable[P, T]) -> Callable[P, T]:
        @functools.wraps(function)
        def timed(*args: P.args, **kwargs: P.kwargs) -> T:
            with self:
                return function(*args, **kwargs)

        return timed

    def __enter__(self) -> None:
        clock = self._clock
        if clock.thread == get_ident():
            if (phase := clock.open[-1]) < self._number:
                clock.charge(phase)
                phase = self._number
            clock.open.append(phase)

    def __exit__(self, *_: object) -> None:
        clock = self._clock
        if clock.thread == get_ident() and len(phases := clock.open) > 1 and (phase := phases.pop()) != phases[-1]:
            clock.charge(0 if self._hides and clock.is_device_busy() else phase)


clock = Clock()
