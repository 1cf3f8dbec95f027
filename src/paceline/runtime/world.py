"""The process group and its lifetime: the one piece of state that every `Accelerator` of a process shares."""

import atexit
import gc
import itertools
import operator
import os
import re
import secrets
import socket
import sys
import weakref
from contextlib import ExitStack
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from typing import Any, Protocol
from weakref import WeakValueDictionary

import torch
import torch.distributed as dist

from paceline.config import environment, internals
from paceline.config.errors import PacelineError, name_processes, ranks_by_side
from paceline.config.placement import Placement, read_placement
from paceline.config.settings import Config
from paceline.config.system import IS_WINDOWS
from paceline.runtime import children, exiting, lifeline, store
from paceline.runtime.cores import own_cpus, usable_core_count
from paceline.runtime.devices import can_communicate, choose_device, identify
from paceline.runtime.generators import seed_generators
from paceline.runtime.stopping import StopSignals
from paceline.runtime.streams import RandomStreams
from paceline.runtime.team import CPU, Team
from paceline.shm import backend

Teams = tuple[tuple[int, ...], ...]

_current: "World | None" = None

# A closed group may still be garbage at a fork. Collecting it in the child would wait for threads that it lacks.
if not IS_WINDOWS:
    os.register_at_fork(after_in_child=gc.freeze)


class Retrier(Protocol):
    """What must start afresh after memory has run out."""

    def abandon_step(self) -> None: ...

    def release(self, team: Team) -> None: ...


class World(Team):
    """The processes of a job, as one of them sees it."""

    START = re.compile(r"\d{8}T\d{6}\.\d{6}Z")

    def __init__(self, placement: Placement, device: torch.device, config: Config) -> None:
        self.placement = placement
        self.rank, self.size = placement.rank, placement.size
        self.members = list(range(self.size))
        self.streams = RandomStreams(self.rank)
        self.cleanup = ExitStack()
        """Whatever is to be undone when the process leaves the job."""
        self.signals = StopSignals(self.cleanup)
        self.has_tried_pinning = self.has_shared_randomness = False
        self._pid = os.getpid()
        self._timeout = timedelta(seconds=config.timeout)
        self._groups: WeakValueDictionary[tuple[str, str, Teams], dist.ProcessGroup] = WeakValueDictionary()
        """torch owns them. Kept past a script's `destroy_process_group`, their store would mislead its next group."""
        self.keys: dist.Store | None = None
        """The store, if the default group was started here."""
        self._cpu_backend = "gloo" if config.transport == "gloo" else backend.register()
        with environment.patched(environment.LOOPBACK_ONLY if self.size == 1 else {}):
            if not dist.is_initialized():
                self._start_default_group(device if can_communicate(device) else CPU)
            self.group(CPU)
        self._default = weakref.ref(dist.group.WORLD)
        self.start = self.exchange("Accelerator()", f"{datetime.now(UTC):%Y%m%dT%H%M%S.%fZ}")[0]
        """What tells this start of the job from others."""
        self.retriers: WeakValueDictionary[int, Retrier] = WeakValueDictionary()
        self._retrier_numbers = itertools.count()

    def add_retrier(self, retrier: Retrier) -> None:
        self.retriers[next(self._retrier_numbers)] = retrier

    @property
    def whole(self) -> Team:
        return self

    def group(self, device: torch.device, purpose: str = "", teams: Teams = ()) -> dist.ProcessGroup:
        """With `teams`, the group of the one that this process is in."""
        key = (device.type, purpose, teams)
        if key not in self._groups:
            if not dist.is_initialized():
                raise PacelineError("The script has called destroy_process_group. Call that last, or not at all.")
            for ranks in teams or [None]:
                made: Any = dist.new_group(ranks and list(ranks), self._timeout, self._backend(device))
                if ranks is None or self.rank in ranks:
                    self._groups[key] = made
        return self._groups[key]

    def private_group(self) -> Any:
        """A group for another thread's messages, which outlasts a script's `destroy_process_group`."""
        keys = dist.PrefixStore(self.exchange("a new group", secrets.token_hex(8))[0], internals.default_store())
        return dist.ProcessGroupGloo(keys, self.rank, self.size, self._timeout)

    def machines_first(self, call: str) -> int:
        """The first process of this machine. Not `rank - local_rank`: a scheduler may deal ranks round the hosts."""
        places = self.exchange(call, (host := socket.gethostname(), self.placement.local_rank))[: self.rank + 1]
        here = [rank for rank, (other, _) in enumerate(places) if other == host]
        return max(rank for rank in here if rank == here[0] or places[rank][1] == 0)

    def share_cores(self) -> None:
        """Do for a scheduler's tasks what a launcher would: each takes its share of the cores that they all may use."""
        if self.placement.scheduler:
            own = (socket.gethostname(), own_cpus())
            sharers = self.exchange("Accelerator()", own).count(own)
            if not environment.read_variable("OMP_NUM_THREADS"):
                torch.set_num_threads(min(torch.get_num_threads(), max(usable_core_count() // sharers, 1)))

    def should_stop(self) -> bool:
        signals = self.signals
        signals.listen()
        if not signals.is_agreed and any(self.exchange("should_stop", signals.is_requested)):
            signals.is_agreed = True
            lifeline.tell("heeded")
        return signals.is_agreed

    def adopt(self, device: torch.device, config: Config) -> None:
        """Serve one more `Accelerator`, with its device and settings."""
        if self.size > 1 and device.type != "cpu" and device != self.streams.device:
            for name, ranks in ranks_by_side(dict(enumerate(self.exchange("Accelerator()", identify(device))))).items():
                if len(ranks) > 1:
                    raise PacelineError(
                        f"{name_processes(ranks).capitalize()} have one device, {name}: a machine needs as many "
                        "devices as processes. Start fewer processes, or pass --cpu."
                    )
        if self.size > 1:
            self.group(device)
        if device.type != "cpu":
            self.streams.device = device
        if "timeout" in config.sources:
            self._timeout = timedelta(seconds=config.timeout)
            for group in self._groups.values():
                group.set_timeout(self._timeout)
        actual = self.transport(CPU)
        if config.transport not in ("auto", actual):
            raise PacelineError(
                f"{config.sources['transport']} asks for {config.transport}, but this job runs on {actual}. Shared "
                "memory needs all processes on one Linux host, and a process's first Accelerator sets the transport."
            )

    @property
    def is_alive(self) -> bool:
        return dist.is_initialized() and dist.group.WORLD is self._default()

    def close(self) -> None:
        if os.getpid() == self._pid:  # a forked child has none of the group's threads
            try:
                self.cleanup.close()
            finally:
                # A gloo group that is still running when the interpreter shuts down can abort the process.
                # NCCL's would wait for the other processes, which after a crash are waiting for this one.
                if self.is_alive and not (self.size > 1 and self.streams.device and exiting.has_crashed()):
                    dist.destroy_process_group()
                self._groups.clear()
                self.keys = None

    def _backend(self, device: torch.device) -> str:
        return self._cpu_backend if device.type == "cpu" else dist.get_default_backend_for_device(device)

    def _start_default_group(self, device: torch.device) -> None:
        keys, variables = (
            (store.for_one(self.cleanup), {}) if self.size == 1 else store.connect(self.placement, self._timeout)
        )
        self.cleanup.enter_context(environment.patched(variables))
        name = self._backend(device)
        dist.init_process_group(
            name if device.type == "cpu" else f"cpu:gloo,{device.type}:{name}",
            store=store.fresh_part(keys, self.placement, self._timeout),
            rank=self.rank,
            world_size=self.size,
            timeout=self._timeout,
        )
        assert dist.group.WORLD is not None
        self._groups[device.type, "", ()], self.keys = dist.group.WORLD, internals.default_store()


def join(config: Config) -> tuple[World, torch.device]:
    """Join the job, or return the world that this process already has, with the device to compute on."""
    global _current
    # Without a launcher, process 0 serves the store. A faster process may already be waiting in it to join again.
    _kept_open = _current and _current.keys
    if _current is not None and not _current.is_alive:
        leave()
    placement = read_placement() if _current is None else _current.placement
    if _current is None and dist.is_initialized():  # the script started a group of its own
        placement = replace(placement, rank=dist.get_rank(), size=dist.get_world_size())
    if placement.size > 1:
        children.require_not_starting()
    device = choose_device(placement, config.cpu)
    is_new = _current is None
    if "timeout" in config.sources:
        lifeline.tell("timeout", seconds=config.timeout)
    _current = _current or World(placement, device, config)
    _current.adopt(device, config)
    if is_new:
        _current.share_cores()
    if config.conventions.shares_randomness and not _current.has_shared_randomness:
        _current.share_randomness("Accelerator()")
        _current.has_shared_randomness = True
    return _current, device


def current() -> World | None:
    return _current


def leave() -> None:
    global _current
    if _current is not None:
        world, _current = _current, None
        world.close()


@atexit.register
def _leave_at_exit() -> None:
    try:
        leave()
    except PacelineError as error:
        print(f"paceline: {error}", file=sys.stderr, flush=True)
        exiting.force_failure()


def set_seed(seed: int) -> None:
    """Seed torch, NumPy and Python. Give every process the same seed: Paceline derives what must differ."""
    try:
        seed = operator.index(seed) % 2**64
    except TypeError:
        raise PacelineError(f"set_seed needs a whole number, but got {seed!r}.") from None
    if _current is None:
        torch.manual_seed(seed)  # also seeds devices that start later
        seed_generators(seed)
    else:
        _current.streams.reseed(seed)
