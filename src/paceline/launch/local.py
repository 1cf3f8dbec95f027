"""Running a script on several processes of this machine, under torch's elastic agent."""

import logging
import os
import signal
import sys
import tempfile
import time
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch.distributed as dist
from torch.distributed.elastic.agent.server import WorkerGroup, WorkerSpec
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, SignalException
from torch.distributed.elastic.rendezvous import RendezvousInfo, RendezvousStoreInfo
from torch.distributed.elastic.rendezvous.static_tcp_rendezvous import StaticTCPRendezvous

from paceline.config import environment
from paceline.config.errors import PacelineError
from paceline.config.settings import Config
from paceline.launch import store
from paceline.runtime.cores import usable_core_count
from paceline.runtime.devices import accelerator_count
from paceline.runtime.stopping import INSISTING_SECONDS, STOP_SIGNALS

_MOST_PROCESSES = 1024
_POLL_SECONDS = 0.1


class _LoopbackRendezvous(StaticTCPRendezvous):
    def __init__(self, timeout: float) -> None:
        self._server = store.serve_on_loopback(timeout)
        super().__init__(store.HOST, self._server.port, 0, 1, uuid.uuid4().hex, int(timeout))

    def next_rendezvous(self) -> RendezvousInfo:
        agents = dist.PrefixStore(self.run_id, self._server)
        return RendezvousInfo(agents, 0, 1, RendezvousStoreInfo(self.master_addr, self.master_port))


class _Agent(LocalElasticAgent):
    """Passes a request to stop on to the workers, and then gives them as long as they need to save."""

    def _start_workers(self, worker_group: WorkerGroup) -> dict[int, Any]:
        pids: dict[int, Any] = super()._start_workers(worker_group)  # which sets handlers of its own
        terminated_at: float | None = None

        def pass_on(number: int, _: object) -> None:
            nonlocal terminated_at
            if number == signal.SIGTERM:
                terminated_at = terminated_at or time.monotonic()
                if time.monotonic() - terminated_at > INSISTING_SECONDS:
                    raise SignalException("Stopped", signal.SIGTERM)
            for pid in pids.values():
                with suppress(ProcessLookupError):
                    os.kill(pid, number)

        for number in STOP_SIGNALS:
            signal.signal(number, pass_on)
        return pids


def launch(command: Sequence[str], processes: int | None, config: Config, flags: Mapping[str, Any]) -> int:
    """Run `python *command` and return the job's exit status. The default is one process for each GPU."""
    processes = processes or (1 if config.cpu else max(accelerator_count(), 1))
    if processes > _MOST_PROCESSES:
        raise PacelineError(f"{processes} processes are more than the {_MOST_PROCESSES} that one machine may run.")
    spec = WorkerSpec(
        role="default",
        local_world_size=processes,
        rdzv_handler=_LoopbackRendezvous(config.timeout),
        entrypoint=sys.executable,
        # The agent replaces "${local_rank}" in each argument, and "$$" with "$".
        args=("-u", *(argument.replace("$", "$$") for argument in command)),
        max_restarts=0,
        monitor_interval=_POLL_SECONDS,
    )
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)  # failures are reported below
    variables = environment.for_local_workers(flags, threads=max(usable_core_count() // processes, 1))
    with tempfile.TemporaryDirectory(prefix="paceline-") as folder, environment.patched(variables):
        try:
            result = _Agent(spec, DefaultLogsSpecs(folder)).run()
        except SignalException as stop:
            return 128 + stop.sigval
    # The agent stops the others with SIGTERM, so that is never the cause if there is another.
    failures = sorted(
        result.failures.items(), key=lambda item: (item[1].exitcode == -signal.SIGTERM, item[1].exitcode > 0)
    )
    for rank, failure in failures[:1]:
        status = failure.exitcode
        how = f"was killed by {failure.signal_name()}" if status < 0 else f"failed with status {status}"
        print(f"paceline: process {rank} {how}.", file=sys.stderr)
        return int(128 - status if status < 0 else status)
    return 0
