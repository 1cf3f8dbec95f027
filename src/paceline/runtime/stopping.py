"""Hearing that the job is about to be stopped, in time to save."""

import ctypes
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from multiprocessing import resource_tracker
from typing import Any

from paceline.config.signals import INSISTING_SECONDS, STOP_SIGNALS, WARNINGS
from paceline.runtime import children
from paceline.runtime.exiting import before_exit, is_exiting


@contextmanager
def _blocking(numbers: Iterable[int]) -> Iterator[None]:
    before = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


class Shield:
    """Keeps loader workers alive through a SIGTERM that reaches every process, while the script is listening."""

    def __init__(self) -> None:
        self.is_up = multiprocessing.RawValue(ctypes.c_bool)

    @contextmanager
    def starting_workers(self, context: Any) -> Iterator[None]:
        """A new worker inherits the signals blocked, and so is safe until it has set its handlers.

        A fork server keeps them blocked, since its workers would end with it. Its other children unblock them.
        """
        method = context.get_start_method()
        if WARNINGS and method != "fork":
            # The tracker ignores SIGTERM, but would die of a warning. Starting it later would unblock SIGTERM here.
            with _blocking(WARNINGS):
                resource_tracker.ensure_running()
        if not (WARNINGS and (self.is_up.value or method == "forkserver")):
            yield
            return
        children.stop_calling("unblock")
        try:
            with _blocking(STOP_SIGNALS):
                yield
        finally:
            children.call_in_each("unblock", signal.pthread_sigmask, signal.SIG_UNBLOCK, STOP_SIGNALS)

    def protect_worker(self) -> None:
        signal.signal(signal.SIGTERM, self._end_unless_up)
        for number in WARNINGS:
            signal.signal(number, lambda *_: None)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)

    def lower(self) -> None:
        self.is_up.value = False

    def _end_unless_up(self, *_: object) -> None:
        if not self.is_up.value:
            os._exit(0)  # as torch's own handler does when the loader ends its workers


class StopSignals:
    """SIGUSR1 is heard from the start. SIGTERM ends the process as usual, until the script has asked about it."""

    def __init__(self, cleanup: ExitStack) -> None:
        self.is_requested = False
        """Whether this process has had a signal."""
        self.is_agreed = False
        """Whether all processes know."""
        self.shield = Shield()
        self._cleanup, self._pid = cleanup, os.getpid()
        self._earlier: dict[int, Any] = {}
        self._terminated_at: float | None = None
        for number in WARNINGS:
            self._catch(number)

    def listen(self) -> None:
        if signal.SIGTERM not in self._earlier and self._catch(signal.SIGTERM):
            self.shield.is_up.value = True
            before_exit(self.shield.lower)  # at exit, workers are ended with SIGTERM
            self._cleanup.callback(self.shield.lower)

    def _catch(self, number: int) -> bool:
        if threading.current_thread() is not threading.main_thread():
            return False
        self._earlier[number] = signal.signal(number, self._hear) or signal.SIG_DFL
        self._cleanup.callback(self._release, number)
        return True

    def _release(self, number: int) -> None:
        if signal.getsignal(number) == self._hear:
            # A late repeat of a request that was heeded must not turn a clean exit into a kill.
            signal.signal(number, signal.SIG_IGN if self.is_agreed and is_exiting() else self._earlier[number])

    def _hear(self, number: int, frame: Any) -> None:
        self.is_requested = True
        if callable(earlier := self._earlier[number]):
            earlier(number, frame)
        elif number == signal.SIGTERM:
            self._terminated_at = self._terminated_at or time.monotonic()
            if os.getpid() != self._pid or time.monotonic() - self._terminated_at > INSISTING_SECONDS:
                signal.signal(number, signal.SIG_DFL)
                signal.raise_signal(number)
