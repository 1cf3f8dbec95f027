"""Following a schedule: fetching on a thread, while the layer before runs."""

import os
import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, Protocol, TypeVar

from paceline.bigmodel.schedule import Schedule

T_co = TypeVar("T_co", covariant=True)


class Carrier(Protocol[T_co]):
    def fetch(self, layer: int) -> T_co: ...

    def drop(self, layer: int) -> None: ...


class Feeder(Generic[T_co]):
    """Any number of threads may ask. What one has been given stays valid for as long as it keeps it."""

    def __init__(self, carrier: Carrier[T_co], sizes: Sequence[int], room: int) -> None:
        self._carrier, self._sizes, self._room = carrier, sizes, room
        self._start()

    def get(self, layer: int) -> T_co:
        if self._pid != os.getpid():  # a forked child has none of the threads
            self._start()
        with self._lock:
            change = self._schedule.use(layer)
            for each in change.drop:
                self._drop(each)
            self._fetched |= {each: self._thread.submit(self._carrier.fetch, each) for each in change.fetch}
            fetched = self._fetched[layer]
        try:
            return fetched.result()
        except Exception:
            self.forget(layer)  # so that it is tried again
            raise

    def forget(self, layer: int) -> None:
        with self._lock:
            self._schedule.forget(layer)
            self._drop(layer)

    def _drop(self, layer: int) -> None:
        self._fetched.pop(layer, None)
        self._thread.submit(self._carrier.drop, layer)

    def _start(self) -> None:
        self._pid, self._lock, self._schedule = os.getpid(), threading.Lock(), Schedule(self._sizes, self._room)
        self._thread = ThreadPoolExecutor(1, "paceline-weights")
        self._fetched: dict[int, Future[T_co]] = {}
