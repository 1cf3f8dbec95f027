"""The key-value store through which the processes of a job find each other."""

import secrets
import socket
import time
from contextlib import ExitStack
from datetime import timedelta
from functools import cache
from tempfile import TemporaryDirectory

import torch.distributed as dist

from paceline.config import environment
from paceline.config.errors import PacelineError, PeerLostError, name_processes
from paceline.config.placement import LOOPBACK, Placement, main_address, main_port
from paceline.config.system import IS_WINDOWS
from paceline.runtime import network

_POLL_SECONDS = 0.005
_NAME_THE_HOST = "Set MASTER_ADDR, for every task, to the host of task 0."


def serve(listener: socket.socket) -> dist.TCPStore:
    """Left to itself, a `TCPStore` listens on every address. Binding first also leaves no race for the port."""
    address, port = listener.getsockname()[:2]
    host = LOOPBACK if address in ("0.0.0.0", "::") else address
    return dist.TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())


def for_one(cleanup: ExitStack) -> dist.Store:
    """On Windows torch has no store in memory."""
    if not IS_WINDOWS:
        return dist.HashStore()
    return dist.FileStore(f"{cleanup.enter_context(TemporaryDirectory(ignore_cleanup_errors=True))}/store")


def connect(placement: Placement, timeout: timedelta) -> tuple[dist.Store, dict[str, str]]:
    """The job's store, and the variables that put process groups on the right interface."""
    if placement.scheduler is None:
        store, _, _ = next(dist.rendezvous("env://", placement.rank, placement.size, timeout=timeout))
        store.set_timeout(timeout)
        return store, {}
    host, port = main_address(placement), main_port(placement)
    if host is None:
        raise PacelineError(f"{placement.scheduler} does not say where task 0 runs. {_NAME_THE_HOST}")
    if port is None:
        raise PacelineError(f"{placement.scheduler} gives the job no id. Set MASTER_PORT to a port of its own.")
    try:
        address = network.resolve(host)
    except OSError as error:
        raise PacelineError(f"Cannot find the host {host}: {error.strerror}. {_NAME_THE_HOST}") from None
    if placement.rank == 0:
        _serve_for_tasks(host, port)
    try:
        # The prefix keeps apart two jobs that hit upon one port.
        store = dist.PrefixStore(placement.job, dist.TCPStore(address, port, timeout=timeout))
    except dist.DistError as error:
        raise PeerLostError(f"Task {placement.rank} found no task 0 at {host}:{port}. {_NAME_THE_HOST}") from error
    if placement.is_one_machine:
        return store, environment.LOOPBACK_ONLY
    if not network.is_loopback(address):  # which, on the main host, its own name may be
        store.set("paceline/address", address)
    return store, environment.on_interface(network.interface_towards(store.get("paceline/address").decode()))


def fresh_part(store: dist.Store, placement: Placement, timeout: timedelta) -> dist.Store:
    """A launcher's store outlives a group, whose keys would mislead the next. So all get a new prefix from process 0.

    No counter would do: each of torchrun's agents counts its own restarts, and a process may die before it counts.
    """
    store, own = dist.PrefixStore("paceline", store), secrets.token_hex(8)
    if placement.rank:
        store.set(f"asks/{placement.rank}", own)
        try:
            prefix = store.get(f"answer/{own}").decode()
        except dist.DistError as error:
            raise PeerLostError(f"Process 0 did not let process {placement.rank} join the job: {error}") from error
        store.set(f"{prefix}/heard/{placement.rank}", "")
        return dist.PrefixStore(prefix, store)
    waiting, deadline = list(range(1, placement.size)), time.monotonic() + timeout.total_seconds()
    while waiting := [rank for rank in waiting if not store.check([f"{own}/heard/{rank}"])]:
        if time.monotonic() > deadline:
            who = name_processes(waiting).capitalize()
            raise PeerLostError(f"{who} did not join the job within {timeout.total_seconds():g} s.")
        for question in (f"asks/{rank}" for rank in waiting):
            if store.check([question]):  # nobody reads the answer to an old one
                store.set(f"answer/{store.get(question).decode()}", own)
        time.sleep(_POLL_SECONDS)
    return dist.PrefixStore(own, store)


@cache  # for as long as the process lives, since the others may join it again before it does
def _serve_for_tasks(host: str, port: int) -> dist.TCPStore:
    if not network.is_own(network.resolve(host)):
        raise PacelineError(f"Task 0 runs on {socket.gethostname()}, but is looked for on {host}. {_NAME_THE_HOST}")
    try:
        return serve(network.listen(network.reachable_at(host), port))
    except OSError as error:
        raise PacelineError(f"Cannot listen on port {port} ({error.strerror}). Set MASTER_PORT to another.") from None
