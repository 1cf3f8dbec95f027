"""How a launcher finds the coordinator, or comes to run it."""

import errno
import socket
import time
from collections.abc import Callable
from contextlib import ExitStack
from queue import SimpleQueue

from paceline.config.errors import PacelineError
from paceline.config.placement import LOOPBACK
from paceline.launch.coordinator import NOTICE_SECONDS, Coordinator, patience_for
from paceline.launch.job import Job
from paceline.launch.roster import terms_of
from paceline.runtime import network
from paceline.runtime.links import Link, Message

Inbox = SimpleQueue[tuple[Link | None, Message]]

_CONNECT_SECONDS = 5.0
_RETRY_SECONDS = 0.2


class Meeting:
    """Once made, `link` leads to the coordinator, whose first message is `answer`."""

    def __init__(self, job: Job, inbox: Inbox, say: Callable[[str], None], cleanup: ExitStack) -> None:
        self._job, self._inbox, self._say, self._cleanup = job, inbox, say, cleanup
        self._token = ""
        self._own_address: str | None = None
        """What to listen on, if this is the main machine."""
        self.main_address = LOOPBACK
        if job.is_one_machine:
            ours, theirs = socket.socketpair()
            self._coordinate(theirs, LOOPBACK)
            self.link = self._greet(ours)
        else:
            self.link = self._connect(str(job.options.main_process_ip), job.options.main_process_port or 0)
        cleanup.callback(self.link.close)

    @property
    def is_main(self) -> bool:
        return self._own_address is not None

    @property
    def main_host(self) -> str:
        return f"{self.answer.get('host')} ({self._job.options.main_process_ip})"

    def listen_for_store(self) -> socket.socket | None:
        """A new socket for each attempt, so that no process of the last can reach it."""
        if self._own_address is None:
            return None
        port = self._job.options.main_process_port if self._job.is_one_machine else None
        try:
            return network.listen(self._own_address, port or 0)
        except OSError as error:
            if not port:
                raise
            self._say(f"paceline: cannot use port {port} ({error.strerror}), so the job takes a free one.")
            return network.listen(self._own_address)

    def _coordinate(self, entrance: socket.socket, address: str) -> None:
        coordinator = Coordinator(self._job, entrance)
        self._cleanup.callback(coordinator.close)
        self._token, self._own_address = coordinator.token, address

    def _connect(self, host: str, port: int) -> Link:
        began, has_said, options = time.monotonic(), False, self._job.options
        while True:
            is_taken = False
            try:
                address = network.resolve(host)  # a cluster may publish a name only once its machine is up
                may_lead = network.is_own(address) if options.machine_rank is None else options.machine_rank == 0
                if may_lead and not self.is_main:
                    is_taken = not self._try_to_coordinate(network.reachable_at(host), port)
                connection = socket.create_connection((address, port), _CONNECT_SECONDS)
                connection.settimeout(None)
                self.main_address = address
                return self._greet(connection)
            except OSError as error:
                problem = error.strerror or str(error)
            waited = time.monotonic() - began
            if is_taken and waited > 1:  # and not by a launcher that was just leaving
                raise PacelineError(f"Port {port} is in use by another program. Choose another --main_process_port.")
            if self.is_main and waited > NOTICE_SECONDS:
                raise PacelineError(
                    f"This is machine 0, but {host}:{port} does not lead to it ({problem}). "
                    "Check --main_process_ip, and that no other machine has --machine_rank 0."
                )
            if waited > (options.join_timeout or 0):
                raise PacelineError(f"After {options.join_timeout:g} s, machine 0 is not at {host}:{port}: {problem}.")
            if waited > NOTICE_SECONDS and not has_said:
                has_said = True
                self._say(f"paceline: waiting for machine 0 at {host}:{port} ({problem}).")
            time.sleep(_RETRY_SECONDS)

    def _try_to_coordinate(self, address: str, port: int) -> bool:
        try:
            self._coordinate(network.listen(address, port), address)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise PacelineError(f"Cannot listen on port {port}: {error.strerror}.") from None
        return self.is_main

    def _greet(self, connection: socket.socket) -> Link:
        job, link = self._job, Link(connection)
        link.patience = patience_for(0)  # a launcher answers at once
        link.listen(lambda *heard: self._inbox.put(heard), beats=not job.is_one_machine)
        link.send(
            "hello",
            host=socket.gethostname(),
            processes=job.options.processes_per_machine,
            rank=job.options.machine_rank,
            terms=terms_of(job),
            token=self._token,
        )
        while (heard := self._inbox.get())[0] is not link:
            pass
        if heard[1]["kind"] not in ("welcome", "end"):
            link.close()
            raise OSError("what answers there is not a launcher")
        link.patience = heard[1].get("patience", link.patience)
        self.answer = heard[1]
        return link
