"""Some of a job's processes, or all of them, and the messages between them."""

import pickle
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from paceline.config.clock import clock
from paceline.config.errors import OUT_OF_MEMORY, PacelineError, PeerOutOfMemoryError, name_processes, require_same
from paceline.config.sites import call_site
from paceline.runtime.messages import all_gather_bytes
from paceline.runtime.stopping import StopSignals
from paceline.runtime.streams import RandomStreams
from paceline.shm import backend

T = TypeVar("T")

CPU = torch.device("cpu")


class Team(ABC):
    """`rank` and `size` count only the `members`, which are ranks in the job."""

    rank: int
    size: int
    members: list[int]
    streams: RandomStreams
    signals: StopSignals

    @property
    @abstractmethod
    def whole(self) -> "Team":
        """All processes of the job."""

    @abstractmethod
    def group(self, device: torch.device, purpose: str = "") -> dist.ProcessGroup:
        """The group that carries tensors on `device`. All processes of the job must first ask for it together."""

    def transport(self, device: torch.device) -> str:
        if device.type != "cpu":
            return dist.get_default_backend_for_device(device)
        return backend.transport_of(self.group(CPU))

    def exchange(self, call: str, value: T) -> list[T]:
        """Every process's `value`, in rank order. All must name the same `call`."""
        return [value] if self.size == 1 else self.exchange_result(call, lambda: value)

    def exchange_result(self, call: str, compute: Callable[[], T], group: dist.ProcessGroup | None = None) -> list[T]:
        """Like `exchange`, and if `compute` refuses its input on any process, all raise that error.

        Messages use a CPU group, and so never wait on a GPU. Another thread than the script's needs a private one.
        """
        if self.size == 1:
            return [compute()]
        try:
            own: tuple[str, Any, str | None] = (call, compute(), None)
        except PacelineError as error:
            own = (call, None, str(error))
        group = self.group(CPU) if group is None else group
        with clock.waiting:
            received = all_gather_bytes(group, call, pickle.dumps(own))
        messages = [own if rank == self.rank else pickle.loads(data) for rank, data in enumerate(received)]
        if short := [rank for rank, each in zip(self.members, messages, strict=True) if each[0] == OUT_OF_MEMORY]:
            raise PeerOutOfMemoryError(f"{name_processes(short).capitalize()} ran out of memory.")
        if any(message[0] != call for message in messages):
            sides = all_gather_bytes(group, "comparing call sites", pickle.dumps(f"{call} at {call_site()}"))
            advice = "Every process must make the same calls in the same order. Look for a branch that only some take."
            require_same("what to do next", dict(zip(self.members, map(pickle.loads, sides), strict=True)), advice)
        refusals = {rank: each[2] for rank, each in zip(self.members, messages, strict=True) if each[2] is not None}
        if refusals:
            rank, refusal = next(iter(refusals.items()))
            raise PacelineError(refusal if len(refusals) == self.size else f"On process {rank}: {refusal}")
        return [message[1] for message in messages]

    def call_off(self) -> None:
        """Answer whichever exchange the others come to next, so that all raise `PeerOutOfMemoryError`."""
        self.exchange(OUT_OF_MEMORY, None)

    def share_randomness(self, call: str) -> None:
        """Give all processes of the job the main one's shared stream."""
        whole = self.whole
        if whole.size > 1:
            state = whole.exchange(call, self.streams.shared_state() if whole.rank == 0 else {})[0]
            self.streams.set_shared_state(state)


class Alone(Team):
    """For work that a process may do without the others."""

    def __init__(self, team: Team) -> None:
        self.rank, self.size, self.members = 0, 1, [team.whole.rank]
        self.streams, self.signals = team.streams, team.signals

    @property
    def whole(self) -> Team:
        return self

    def group(self, device: torch.device, purpose: str = "") -> dist.ProcessGroup:
        raise PacelineError("A process that works alone has no group.")
