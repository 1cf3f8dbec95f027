"""Following a schedule: fetching on a thread, while the layer before runs."""

import os
import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Generic, Protocol, TypeVar

from paceline.bigmodel.schedule import Schedule

T_co = TypeVar("T_co", covariant=True)


class Carrier(Protocol[T_co]):
    def fetch(self, layer: int) -> T_co: ...

    def drop(self, layer: int) -> None:
        """Called on the script's own thread, which therefore cannot be writing to the layer meanwhile."""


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
            self._fetched |= {each: self._fetch(each) for each in change.fetch}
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

    def _fetch(self, layer: int) -> Future[T_co]:
        try:
            return self._thread.submit(self._carrier.fetch, layer)
        except RuntimeError:  # Python closes its pools when the main thread returns, though others may go on
            (fetched := Future[T_co]()).set_result(self._carrier.fetch(layer))
            return fetched

    def _drop(self, layer: int) -> None:
        if layer in self._fetched:
            wait([self._fetched.pop(layer)])
        self._carrier.drop(layer)

    def _start(self) -> None:
        self._pid, self._lock, self._schedule = os.getpid(), threading.Lock(), Schedule(self._sizes, self._room)
        self._thread = ThreadPoolExecutor(1, "paceline-weights")
        self._fetched: dict[int, Future[T_co]] = {}
