"""Messages and sums between hosts, on TCP connections of our own.

gloo passes each call between threads, and its all-gather takes a round for every host. Here the calling thread does the
work, and each round doubles what a host has gathered: it sends all of that to one host, and gets as much from another.
"""

import json
import math
import pickle
import secrets
import select
import socket
import struct
import time
from contextlib import ExitStack, suppress
from datetime import timedelta
from typing import Any, NamedTuple

import psutil
import torch
import torch.distributed as dist
from torch import Tensor

from paceline.config import environment
from paceline.shm import algorithms, frames

_LENGTH = struct.Struct("q")
_GREETING_SECONDS = 5.0
_NAP_MILLISECONDS = 50
_FRAME_BYTES = 1400  # one packet
_PART_BYTES = 2**20


class _Round(NamedTuple):
    outward: socket.socket
    inward: socket.socket


class Wire:
    """Joins the members of a gloo group. Where they cannot connect, or gloo is told how to travel, it uses gloo."""

    def __init__(self, gloo: Any) -> None:
        self._gloo, self._rank, self._size = gloo, gloo.rank(), gloo.size()
        self._rounds: list[_Round] = []
        self._sockets, self._timeout = ExitStack(), math.inf
        self._connect()

    def set_timeout(self, timeout: timedelta) -> None:
        self._timeout = timeout.total_seconds()
        if self._gloo is not None:
            self._gloo.set_timeout(timeout)

    def all_gather(self, data: bytes) -> list[bytes]:
        if self._gloo is None:
            raise ConnectionError("an earlier call failed")
        if not self._rounds:
            return frames.all_gather(self._gloo, data)
        held = [data]
        for each in self._rounds:
            held += pickle.loads(self._swap_any_length(each, pickle.dumps(held[: self._size - len(held)])))
        return held[-self._rank :] + held[: -self._rank]

    def all_reduce(self, flat: Tensor, op: str) -> None:
        """Each part goes round the ring to be summed, and then its sum does, so all hosts get the same bits."""
        if not self._rounds:
            sent = flat.int() if flat.dtype == torch.int16 else flat  # which gloo lacks
            self._gloo.allreduce([sent], getattr(dist.ReduceOp, op.upper())).wait()
            flat.copy_(sent)
            return
        ring, size = self._rounds[0], self._size
        for piece in flat.split(_PART_BYTES // flat.itemsize * size):
            parts = piece.tensor_split(size)
            arrived = torch.empty_like(parts[0])
            for turn in range(2 * (size - 1)):
                sent, kept = parts[(self._rank + turn) % size], parts[(self._rank + turn + 1) % size]
                target = arrived[: len(kept)] if turn < size - 1 else kept
                self._swap(ring, _memory(sent), _memory(target))
                if target is not kept:
                    algorithms.reduce_into(kept, [target, kept], op)

    def close(self) -> None:
        for connection in (each for pair in self._rounds for each in pair):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)  # a forked loader worker may hold it too
        self._sockets.close()
        self._gloo = None  # which closes its connections

    def _swap_any_length(self, sockets: _Round, data: bytes) -> bytes:
        """The first frame has the length, and room for most messages."""
        message, frame = memoryview((_LENGTH.pack(len(data)) + data).ljust(_FRAME_BYTES)), bytearray(_FRAME_BYTES)
        self._swap(sockets, message[:_FRAME_BYTES], memoryview(frame))
        end = _LENGTH.size + _LENGTH.unpack_from(frame)[0]
        self._swap(sockets, message[_FRAME_BYTES:], memoryview(rest := bytearray(max(end - _FRAME_BYTES, 0))))
        return bytes(frame + rest)[_LENGTH.size : end]

    def _swap(self, sockets: _Round, unsent: memoryview, unfilled: memoryview) -> None:
        try:
            _swap(sockets, unsent, unfilled, time.monotonic() + self._timeout)
        except BaseException:
            self.close()  # so that the hosts that wait for this one learn of it
            raise

    def _connect(self) -> None:
        distances = [2**power for power in range((self._size - 1).bit_length())]
        own, listener = None, None
        with ExitStack() as meeting:
            with suppress(OSError):
                if listener := _listen():
                    # What arrives is unpickled, so only a member may connect.
                    own = [*meeting.enter_context(listener).getsockname()[:2], secrets.token_hex(16)]
            places = self._from_all(own)
            outward, inward = [], []
            with suppress(OSError):
                for distance in distances if all(places) else ():
                    host, port, secret = places[self._rank - distance]
                    outward.append(self._keep(socket.create_connection((host, port), _GREETING_SECONDS)))
                    outward[-1].sendall(_greeting(secret, distance))
            if all(self._from_all(len(outward) == len(distances))) and listener and own:
                with suppress(OSError):
                    inward = self._admit(listener, [_greeting(own[2], distance) for distance in distances])
            if all(self._from_all(bool(inward))):
                self._rounds = list(map(_Round, outward, inward))
                for connection in (*outward, *inward):
                    connection.setblocking(False)
            else:
                self._sockets.close()

    def _admit(self, listener: socket.socket, greetings: list[bytes]) -> list[socket.socket]:
        """The members are in the listener's queue already."""
        admitted: dict[bytes, socket.socket] = {}
        while len(admitted) < len(greetings):
            connection = self._keep(listener.accept()[0])
            with suppress(OSError):
                if (greeting := connection.recv(len(greetings[0]), socket.MSG_WAITALL)) in greetings:
                    admitted[greeting] = connection
                    continue
            connection.close()
        return [admitted[greeting] for greeting in greetings]

    def _keep(self, connection: socket.socket) -> socket.socket:
        self._sockets.enter_context(connection).setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.settimeout(_GREETING_SECONDS)
        return connection

    def _from_all(self, value: Any) -> list[Any]:
        return list(map(json.loads, frames.all_gather(self._gloo, json.dumps(value).encode())))


def _greeting(secret: str, distance: int) -> bytes:
    return secret.encode() + _LENGTH.pack(distance)


def _listen() -> socket.socket | None:
    """On the address that gloo has."""
    if environment.read_variable("GLOO_DEVICE_TRANSPORT"):  # such as with TLS
        return None
    host = socket.gethostname()
    if names := environment.read_variable("GLOO_SOCKET_IFNAME"):
        held = psutil.net_if_addrs().get(names.split(",")[0], ())
        host = next((each.address for each in held if each.family in (socket.AF_INET, socket.AF_INET6)), host)
    family, *_, address = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0]
    listener = socket.create_server(address, family=family)
    listener.settimeout(_GREETING_SECONDS)
    return listener


def _swap(sockets: _Round, unsent: memoryview, unfilled: memoryview, deadline: float) -> None:
    """Send and receive at once, since long messages fill the buffers of both sides."""
    while unsent or unfilled:
        poll = select.poll()
        if unsent:
            poll.register(sockets.outward, select.POLLOUT)
        if unfilled:
            poll.register(sockets.inward, select.POLLIN)
        if not (events := poll.poll(_NAP_MILLISECONDS)) and time.monotonic() > deadline:
            raise TimeoutError("timed out")
        for descriptor, _ in events:
            if descriptor == sockets.outward.fileno():
                unsent = unsent[sockets.outward.send(unsent) :]
            elif count := sockets.inward.recv_into(unfilled):
                unfilled = unfilled[count:]
            else:
                raise ConnectionError("the connection was closed")


def _memory(flat: Tensor) -> memoryview:
    return flat.view(torch.uint8).numpy().data
