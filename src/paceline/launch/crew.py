"""A keeper and its workers, as their launcher sees them."""

import codecs
import os
import signal
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from contextvars import copy_context
from typing import IO, Any

from paceline.config import environment
from paceline.launch.attempt import Ending
from paceline.launch.job import Job
from paceline.runtime import network
from paceline.runtime.links import Link, Message

_SWEEP_SECONDS = 15.0


class Crew:
    def __init__(self, job: Job, start: Message, address: str, listener: socket.socket | None, relays: bool) -> None:
        """`start` is the coordinator's order. `listener`, which is given up, is for the job's store."""
        options, count = job.options, job.options.processes_per_machine or 0
        first_local = job.task.local_rank * count if job.task else 0  # a scheduler may put several on a host
        ours, theirs = socket.socketpair()
        handed = [each.fileno() for each in (theirs, listener) if each]
        # The script's name is among the arguments so that `ps` and `pkill` find forked workers by it.
        arguments = [str(handed[0]), str(handed[1]) if listener else "", job.program.kind, *job.program.command]
        output = subprocess.PIPE if relays else None
        self._process = subprocess.Popen(
            [sys.executable, "-u", "-P", "-m", "paceline.launch.keeper", *arguments],
            env=_variables(job, start, address),
            pass_fds=handed,
            stdin=subprocess.DEVNULL if relays else None,
            stdout=output,
            stderr=output,
            start_new_session=True,  # so that each signal reaches the workers once, through the launcher
        )
        for each in filter(None, (theirs, listener)):
            each.close()
        self.link = Link(ours)
        self.link.send(
            "plan",
            prologue=job.prologue.statements,
            workers=[
                environment.for_process(start["first_rank"] + index, first_local + index) for index in range(count)
            ],
            log_dir=options.log_dir,
            tee=options.tee,
            stall_seconds=options.stall_seconds,
            timeout=job.config.timeout,
        )
        # The context is how a Jupyter kernel knows which cell is printing.
        self._relays = [
            threading.Thread(target=copy_context().run, args=(_relay, source, target), daemon=True)
            for source, target in ((self._process.stdout, sys.stdout), (self._process.stderr, sys.stderr))
            if source
        ]
        for relay in self._relays:
            relay.start()

    def describe_end(self) -> str:
        return Ending(self._process.wait() or 1).describe()

    def dismiss(self, release: bool) -> None:
        """Wait until all are gone. Without `release`, that goes for every descendant."""
        if release:
            self.link.send("release")
        self.link.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_SWEEP_SECONDS)
        if not release or self._process.returncode is None:  # for a keeper that was itself killed, or is stuck
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
        for relay in self._relays:
            relay.join(1)


def _variables(job: Job, start: Message, address: str) -> dict[str, str]:
    options = job.options
    address = start["address"] if start["address"] and network.is_loopback(address) else address
    local_size = (job.task.local_size if job.task else 1) * (options.processes_per_machine or 0)
    is_local = network.is_loopback(address)
    return {
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1",  # without which a timeout on NCCL is a hang
        **environment.read_all(),
        **job.variables,
        **(environment.LOOPBACK_ONLY if is_local else environment.on_interface(network.interface_towards(address))),
        **environment.for_job(start["size"], local_size, address, start["port"], start["number"]),
        "GROUP_RANK": str(start["machine_rank"]),
        "GROUP_WORLD_SIZE": str(start["machines"]),
        "ROLE_NAME": options.role,
        "ROLE_WORLD_SIZE": str(start["size"]),
        "TORCHELASTIC_MAX_RESTARTS": str(options.max_restarts),
        "TORCHELASTIC_RUN_ID": options.rdzv_id or f"{socket.gethostname()}-{os.getpid()}",
    }


def _relay(source: IO[bytes], target: Any) -> None:
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    with source:
        while data := os.read(source.fileno(), 65536):
            target.write(decoder.decode(data))
            target.flush()
