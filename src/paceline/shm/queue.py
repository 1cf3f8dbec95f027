"""Runs a group's collectives in the order of their calls: at once, or on a thread for `async_op=True`."""

import threading
from collections.abc import Callable
from concurrent import futures
from contextlib import suppress
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from paceline.config.clock import clock
from paceline.config.errors import PacelineError
from paceline.config.sites import call_site
from paceline.shm.channel import Channel

T = TypeVar("T")


class Work(dist.Work):
    """torch's handle on a collective. Unlike one made from a future, its `wait` raises what went wrong."""

    def __init__(self, outputs: list[Tensor], running: futures.Future[None] | None) -> None:
        super().__init__()
        self._outputs, self._running = outputs, running

    def wait(self, timeout: timedelta | None = None) -> bool:
        if self._running is not None:
            try:
                with clock.communication:
                    self._running.result(timeout.total_seconds() if timeout else None)
            except TimeoutError:
                raise PacelineError(f"The collective did not finish within {timeout}.") from None
        return True

    def is_completed(self) -> bool:
        return self._running is None or self._running.done()

    def result(self) -> list[Tensor]:
        self.wait()
        return self._outputs

    def get_future(self) -> Any:
        future: torch.futures.Future[Any] = torch.futures.Future()

        def finish(_: object = None) -> None:
            try:
                outputs = self.result()
            except Exception as error:
                future.set_exception(error)
            else:
                future.set_result(outputs)

        if self._running is None:
            finish()
        else:
            self._running.add_done_callback(finish)
        return future


class Queue:
    def __init__(self, channel: Channel) -> None:
        self.on_failure: Callable[[], None] = lambda: None
        self._channel, self._own = channel, threading.local()
        self._thread = futures.ThreadPoolExecutor(
            1, "paceline-shm", initializer=setattr, initargs=(self._own, "is_running", True)
        )
        self._has_started = False

    def run(self, collective: Callable[..., T], *arguments: Any) -> T:
        if self._has_started and not self._is_in_callback():
            with suppress(RuntimeError):  # at exit the thread has been joined
                self._thread.submit(int).result()  # an empty task, which ends after all that were started
            self._has_started = False
        with clock.communication:
            return self._run(collective, arguments)

    def start(self, outputs: list[Tensor], collective: Callable[..., None], *arguments: Any) -> Work:
        if self._is_in_callback():  # which may wait for it, as those of DDP's hooks do
            self._run_in_background(collective, arguments, call_site())
            return Work(outputs, None)
        self._has_started = True
        return Work(outputs, self._thread.submit(self._run_in_background, collective, arguments, call_site()))

    def close(self) -> None:
        self._thread.shutdown()

    def _is_in_callback(self) -> bool:
        """Whether this is the queue's own thread, which also runs the callbacks of futures."""
        return hasattr(self._own, "is_running")

    def _run(self, collective: Callable[..., T], arguments: tuple[Any, ...]) -> T:
        try:
            return collective(*arguments)
        except BaseException as error:
            self._channel.fail(error)
            self.on_failure()
            raise

    def _run_in_background(self, collective: Callable[..., None], arguments: tuple[Any, ...], site: str) -> None:
        self._channel.site = site
        try:
            with torch.inference_mode():  # the caller may have been in it, and a thread does not inherit that
                self._run(collective, arguments)
        finally:
            self._channel.site = None
