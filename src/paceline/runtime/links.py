"""Messages between launchers and their processes: a JSON object a line, so that a stranger's bytes stay data."""

import json
import math
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

Message = dict[str, Any]

_LONGEST_LINE = 16 * 2**20
_BEAT_SECONDS = 0.5


class Link:
    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self.patience = math.inf
        """How long the other end may be silent. It beats only if it listens with `beats=True`."""
        self.has_fallen_silent = False
        self.silence = 0.0
        """Counted in beats, since the clock also runs while a job is suspended."""
        self._sending = threading.Lock()
        self._reader: threading.Thread | None = None

    def send(self, kind: str, **fields: Any) -> None:
        """A broken link is not an error here: whoever listens learns of it."""
        with self._sending, suppress(OSError):
            self.socket.sendall(json.dumps({"kind": kind, **fields}).encode() + b"\n")

    def listen(self, hear: Callable[["Link", Message], object], beats: bool = False) -> None:
        """Call `hear` from a thread with each message, and at last with one of the kind "closed"."""
        self._reader = threading.Thread(target=self._read, args=(hear,), name="paceline-link", daemon=True)
        self._reader.start()
        if beats:
            threading.Thread(target=self._beat, name="paceline-beat", daemon=True).start()

    def drain(self) -> None:
        """Hear what has been sent, without waiting for the other end to close. A forked child may still hold it."""
        self._shut(socket.SHUT_RD)
        self.wait_closed()

    def wait_closed(self, timeout: float | None = None) -> None:
        if self._reader is not None:
            self._reader.join(timeout)

    def close(self) -> None:
        self._shut(socket.SHUT_RDWR)
        self.wait_closed()
        with self._sending:
            self.socket.close()

    def _shut(self, how: int) -> None:
        with suppress(OSError):
            self.socket.shutdown(how)

    def _read(self, hear: Callable[["Link", Message], object]) -> None:
        with suppress(OSError, ValueError, RecursionError), self.socket.makefile("rb") as lines:
            while (line := lines.readline(_LONGEST_LINE)).endswith(b"\n"):
                self.silence = 0.0
                if line != b"\n":
                    hear(self, {"kind": None, **json.loads(line)} if line[:1] == b"{" else {"kind": None})
        hear(self, {"kind": "closed"})

    def _beat(self) -> None:
        assert self._reader is not None
        while self._reader.is_alive():
            self._reader.join(_BEAT_SECONDS)
            self.silence += _BEAT_SECONDS
            if self.silence > self.patience:
                self.has_fallen_silent = True
                self._shut(socket.SHUT_RDWR)  # which also frees a sender that waits on a cut link
            elif self._sending.acquire(blocking=False):
                with suppress(OSError):
                    self.socket.send(b"\n", socket.MSG_DONTWAIT)
                self._sending.release()
