"""The key-value store through which the processes of a job find each other."""

import socket
from datetime import timedelta
from functools import cache

import torch.distributed as dist

from paceline.config import environment
from paceline.config.errors import PacelineError, PeerLostError
from paceline.config.placement import LOOPBACK, Placement, main_address, main_port
from paceline.runtime import network

_NAME_THE_HOST = "Set MASTER_ADDR, for every task, to the host of task 0."


def serve(listener: socket.socket) -> dist.TCPStore:
    """Left to itself, a `TCPStore` listens on every address. Binding first also leaves no race for the port."""
    address, port = listener.getsockname()[:2]
    host = LOOPBACK if address in ("0.0.0.0", "::") else address
    return dist.TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())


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


@cache  # for as long as the process lives, since the others may join it again before it does
def _serve_for_tasks(host: str, port: int) -> dist.TCPStore:
    if not network.is_own(network.resolve(host)):
        raise PacelineError(f"Task 0 runs on {socket.gethostname()}, but is looked for on {host}. {_NAME_THE_HOST}")
    try:
        return serve(network.listen(network.reachable_at(host), port))
    except OSError as error:
        raise PacelineError(f"Cannot listen on port {port} ({error.strerror}). Set MASTER_PORT to another.") from None
