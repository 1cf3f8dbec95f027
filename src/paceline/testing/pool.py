"""Worker processes that are kept from one call to the next, since starting one costs an import of torch."""

import atexit
import pickle
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from multiprocessing import get_start_method
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from paceline.config import environment, kinds
from paceline.config.errors import PacelineError, name_processes
from paceline.config.placement import LOOPBACK
from paceline.config.system import require_posix
from paceline.runtime import network, shipping, store

T = TypeVar("T")

_GRACE_SECONDS = 5.0  # for the others to notice that one has failed


class Job(NamedTuple):
    variables: dict[str, str]
    folder: Path
    import_path: list[str]
    start_method: str | None
    call: bytes


class Outcome(NamedTuple):
    value: bytes
    failed_at: float | None = None


class _Worker:
    def __init__(self, variables: Mapping[str, str]) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            command = [sys.executable, "-u", "-m", "paceline.testing.worker", str(theirs.fileno())]
            self.process = subprocess.Popen(
                command, pass_fds=[theirs.fileno()], stdin=subprocess.DEVNULL, env=variables
            )
        self.connection = Connection(ours.detach())

    def receive(self) -> Outcome | None:
        """None if the process has died."""
        try:
            outcome: Outcome = self.connection.recv()
        except (EOFError, ConnectionError):
            self.process.wait()
            return None
        return outcome

    def stop(self) -> None:
        self.connection.close()
        self.process.kill()
        self.process.wait()


_idle: list[_Worker] = []


def run(
    fn: Callable[..., T],
    num_processes: int,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    timeout: float = 300,
) -> list[T]:
    """Call `fn(*args, **kwargs)` on each process of a new job, and return the results in rank order.

    `fn` makes its own `Accelerator`, as a script would. If it raises, the first error is raised here.
    """
    require_posix("testing.run")
    size = kinds.COUNT.read(num_processes, "num_processes")
    timeout = kinds.SECONDS.read(timeout, "timeout")
    try:
        call = shipping.dumps((fn, tuple(args), dict(kwargs or {})))
    except (pickle.PicklingError, TypeError) as error:
        raise PacelineError(f"The function or its arguments cannot be sent to another process: {error}") from error
    server = store.serve(network.listen(LOOPBACK))
    variables = job_variables(size, server.port)
    workers = [_take_worker(variables) for _ in range(size)]
    outcomes: dict[int, Outcome | None] = {}
    try:
        for rank, worker in enumerate(workers):
            ranked = variables | environment.for_process(rank, rank)
            worker.connection.send(Job(ranked, Path.cwd(), sys.path, get_start_method(allow_none=True), call))
        _collect(workers, outcomes, timeout)
    finally:
        for rank, worker in reversed(list(enumerate(workers))):
            if outcomes.get(rank) is None:
                worker.stop()
            else:
                _idle.append(worker)
    _raise_first_failure(workers, outcomes, timeout)
    return [pickle.loads(outcome.value) for _, outcome in sorted(outcomes.items()) if outcome]


def job_variables(size: int, port: int) -> dict[str, str]:
    """All variables for a worker whose store is at `port`, but for its rank."""
    return (
        {"OMP_NUM_THREADS": "1"}
        | environment.read_all()
        | environment.hand_down({}, {})
        | environment.LOOPBACK_ONLY
        | environment.for_job(size, size, LOOPBACK, port)
    )


def _take_worker(variables: Mapping[str, str]) -> _Worker:
    while _idle:
        worker = _idle.pop()
        if worker.process.poll() is None:
            return worker
        worker.stop()
    return _Worker(variables)


def _collect(workers: list[_Worker], outcomes: dict[int, Outcome | None], timeout: float) -> None:
    deadline = time.monotonic() + timeout
    waiting: dict[Any, int] = {worker.connection: rank for rank, worker in enumerate(workers)}
    while waiting and (ready := wait(list(waiting), max(deadline - time.monotonic(), 0))):
        for connection in ready:
            rank = waiting.pop(connection)
            outcome = outcomes[rank] = workers[rank].receive()
            if outcome is None or outcome.failed_at is not None:
                deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)


def _raise_first_failure(workers: list[_Worker], outcomes: dict[int, Outcome | None], timeout: float) -> None:
    for rank, outcome in outcomes.items():
        if outcome is None:
            raise PacelineError(f"Process {rank} died with status {workers[rank].process.returncode}.")
    failures = [(each.failed_at, each.value) for each in outcomes.values() if each and each.failed_at is not None]
    if failures:
        raise pickle.loads(min(failures)[1])
    if late := [rank for rank in range(len(workers)) if rank not in outcomes]:
        raise PacelineError(f"{name_processes(late).capitalize()} did not finish within {timeout:g} s.")


@atexit.register
def _stop_idle() -> None:
    while _idle:
        _idle.pop().stop()
