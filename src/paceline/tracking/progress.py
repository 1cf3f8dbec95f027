"""One bar for the whole job, or plain lines where there is no terminal."""

import sys
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, Generic, NamedTuple, TypeVar

from tqdm import tqdm

from paceline.config import kinds
from paceline.config.errors import PacelineError
from paceline.tracking.counting import Count, count_of

T = TypeVar("T")

_BETWEEN_FRAMES = 0.2  # seconds
_RECENT = 60.0  # seconds that the speed is taken over, so that a slow start is forgotten


class _Bar(tqdm):  # type: ignore[type-arg]
    # tqdm's own thread and lock are not safe to fork, and its lock would fix multiprocessing's start method.
    monitor_interval = 0
    _lock = threading.RLock()


class _Mark(NamedTuple):
    time: float
    batches: int
    samples: int


class _Meter:
    """Times only the batches of this run, from the arrival of the first."""

    def __init__(self, count: Count, title: str, every: float, done: int) -> None:
        self._count, self._title, self._done = count, title, done
        self._first = self._latest = _Mark(time.monotonic(), 0, 0)
        self._marks = deque([self._first])
        self._bar: Any = None
        if sys.stderr.isatty():
            form = "{desc} {percentage:3.0f}% |{bar}| " if count.total else "{desc} "
            self._bar = _Bar(
                desc=title,
                total=count.total,
                initial=done,
                unit=self._place(),
                bar_format=form + "{unit}",  # the one field that tqdm shows as it is given
                dynamic_ncols=True,
                leave=None,  # an inner loop's bar is cleared
            )
        self._pause = every if self._bar is None else _BETWEEN_FRAMES
        self._due = self._first.time + self._pause

    def add(self, number: int, samples: int) -> None:
        self._done = number
        self._latest = _Mark(time.monotonic(), self._latest.batches + 1, self._latest.samples + samples)

    def show_if_due(self) -> None:
        latest, marks, total = self._latest, self._marks, self._count.total
        if latest.time < self._due or self._done == total:
            return
        while len(marks) > 1 and marks[1].time < latest.time - _RECENT:
            marks.popleft()
        parts = [self._place(), self._speed(marks[0])]
        if total and self._done < total:
            each = (latest.time - marks[0].time) / (latest.batches - marks[0].batches)
            parts.append(f"{tqdm.format_interval(each * (total - self._done))} left")
        self._show(parts)
        marks.append(latest)
        self._due = latest.time + self._pause

    def close(self) -> None:
        spent = tqdm.format_interval(self._latest.time - self._first.time)
        self._show([self._place(), self._speed(self._first), f"took {spent}"])
        if self._bar is not None:
            self._bar.close()

    def _place(self) -> str:
        return f"batch {self._done:,}" + (f" of {self._count.total:,}" if self._count.total else "")

    def _speed(self, since: _Mark) -> str:
        speed = (self._latest.samples - since.samples) / max(self._latest.time - since.time, 1e-9)
        return f"{speed:{',.0f' if speed >= 100 else '.3g'}} {self._count.unit}/s"

    def _show(self, parts: list[str]) -> None:
        if self._bar is None:
            print(f"{self._title} {', '.join(parts)}", file=sys.stderr, flush=True)
        else:
            self._bar.n, self._bar.unit = self._done, ", ".join(parts)
            self._bar.refresh()


class Progress(Generic[T]):
    """The loader's own batches. Each loop over it has a bar."""

    def __init__(self, loader: Iterable[T], description: str | None, every: float, is_shown: bool) -> None:
        if not isinstance(loader, Iterable) and not hasattr(loader, "__getitem__"):
            raise PacelineError(f"progress takes a loader or another iterable, but got {loader!r}.")
        self._loader, self._is_shown = loader, is_shown
        self._title = f"{'paceline' if description is None else description}:"
        self._every = kinds.PAUSE.read(every, "The argument every")

    def __len__(self) -> int:
        return len(self._loader)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[T]:
        batches = iter(self._loader)  # now, as on the other processes: starting a pass is collective
        return self._watched(batches, count_of(self._loader)) if self._is_shown else batches

    def _watched(self, batches: Iterator[T], count: Count) -> Iterator[T]:
        meter = None
        try:
            for batch in batches:
                number, samples = count.take()
                meter = meter or _Meter(count, self._title, self._every, number - 1)
                try:
                    yield batch
                finally:
                    meter.add(number, samples)
                meter.show_if_due()
        finally:
            if meter is not None:
                meter.close()
