"""The coordinator's part in one attempt: starting it, watching it, and deciding when to stop it."""

import math
import signal
import time
from itertools import accumulate
from typing import Any

from paceline.launch.attempt import Attempt
from paceline.launch.roster import Member
from paceline.runtime import network
from paceline.runtime.links import Message

_EXIT_SECONDS = 30.0  # for a failed script's exit handlers, before the others are stopped
_STOP_SECONDS = 10.0  # from SIGTERM to SIGKILL, after a failure
_LINGER_SECONDS = 8.0
_CAUSE_SECONDS = 4.0
_STACK_SECONDS = 5.0


class Supervision:
    def __init__(self, members: list[Member], number: int) -> None:
        self.members = members
        self.attempt = Attempt([member.host for member in members for _ in range(member.processes)])
        self._stop_at = self._report_at = self._explain_at = math.inf
        self._wait: Message = {}
        self._stacks: dict[int, Message] = {}
        self._reported: set[tuple[frozenset[str], int]] = set()
        self._start(number)

    @property
    def is_growing(self) -> bool:
        return self.attempt.expects_sigterm

    @property
    def is_over(self) -> bool:
        return all(member.is_done or member.loss for member in self.members)

    @property
    def lost(self) -> list[Member]:
        return [member for member in self.members if member.loss and not member.is_done]

    @property
    def leavers(self) -> list[Member]:
        return [member for member in self.members if member.signal]

    @property
    def interrupted(self) -> list[Member]:
        return [member for member in self.members if member.signal == signal.SIGINT]

    @property
    def changes_machines(self) -> bool:
        """Whether one has come, was lost, or was told to leave."""
        return bool(self.is_growing or self.lost or self.leavers)

    @property
    def has_only_made_room(self) -> bool:
        """Whether it was stopped for a newcomer, and nothing went wrong besides."""
        return self.is_growing and not (self.lost or self.attempt.has_cause)

    def hear(self, member: Member, message: Message) -> None:
        match message:
            case {"kind": "ended" | "exited" as kind, "status": status}:
                self.attempt.note(message)
                if status:
                    self._note_failure(has_exited=kind == "exited", may_linger=message.get("may_linger", False))
            case {"kind": "heeded"}:
                for each in self.members:
                    each.signal = each.signal or (signal.SIGUSR1 if each.is_warned else None)
            case {"kind": "waiting"} if self._report_at == math.inf and not self.attempt.is_stopping:
                self._wait, self._stacks, self._report_at = message, {}, time.monotonic() + _STACK_SECONDS
                self.tell_all("where")
            case {"kind": "stack", "rank": rank}:
                self._stacks[rank] = message
            case {"kind": "leaving", "signal": signal.SIGUSR1}:
                member.is_warned = True
            case {"kind": "leaving", "signal": number} if member.signal != signal.SIGINT:
                member.signal = number
                if number == signal.SIGINT:
                    self.stop()
                elif member.is_done:  # it has no process left to pass the request on to the others
                    self.tell_all("terminate")
            case {"kind": "closed"} if not member.is_done:
                self.stop(0)  # nothing can be saved without it, and the others may be stuck on its sockets
            case {"kind": "done"}:
                member.is_done = True

    def keep_time(self) -> None:
        now = time.monotonic()
        heard = self._stacks.keys() | {rank for rank, each in self.attempt.endings.items() if each.has_exited}
        if self._report_at < math.inf and (now > self._report_at or len(heard) == len(self.attempt.hosts)):
            self._report_stall()
        if now > self._stop_at:
            self.stop()
        if now > self._explain_at and not self.attempt.is_stopping:
            self._explain_at = math.inf
            self.tell_all("say", text=self.attempt.report_lingering())

    def stop(self, seconds: float = _STOP_SECONDS) -> None:
        if self._report_at < math.inf:
            self._report_stall()
        for member in self.members:
            if member.signal != signal.SIGINT:  # its launcher has seen to it
                member.link.send("kill_after", seconds=seconds)
                if not self.attempt.is_stopping:
                    member.link.send("terminate")
        self.attempt.is_stopping = True
        self._stop_at = math.inf

    def make_room(self, grace_period: float) -> bool:
        """Ask the processes to save and end, so that they can start again with one more machine."""
        if self.attempt.endings or self.attempt.is_stopping or self.is_growing or self.leavers:
            return False
        self.attempt.expects_sigterm = True
        self.tell_all("terminate")
        self.tell_all("kill_after", seconds=grace_period)
        return True

    def tell_all(self, kind: str, **fields: Any) -> None:
        for member in self.members:
            member.link.send(kind, **fields)

    def _note_failure(self, has_exited: bool, may_linger: bool) -> None:
        now = time.monotonic()
        if has_exited and (self.attempt.has_cause or self.is_growing):
            self.stop()
        elif has_exited:  # the cause may be on its way out through a `finally`
            self._stop_at = min(self._stop_at, now + _CAUSE_SECONDS)
        elif not may_linger:  # in a debugger, or for a background save that stopping the others would cost
            self._stop_at = min(self._stop_at, now + _EXIT_SECONDS)
            self._explain_at = now + _LINGER_SECONDS if len(self.attempt.failures()) == 1 else self._explain_at

    def _start(self, number: int) -> None:
        starts = list(accumulate((member.processes for member in self.members), initial=0))
        # The main machine may know itself only by a loopback address. The others' links tell its real one.
        seen = (network.plain(member.link.socket.getsockname()[0]) for member in self.members[1:])
        address = next((each for each in seen if not network.is_loopback(each)), None)
        for rank, (member, first_rank) in enumerate(zip(self.members, starts, strict=False)):
            member.is_ready = member.is_done = member.is_warned = False
            member.link.send(
                "start",
                number=number,
                machine_rank=rank,
                machines=len(self.members),
                first_rank=first_rank,
                size=starts[-1],
                address=address,
                port=self.members[0].store_port,
            )

    def _report_stall(self) -> None:
        self._report_at = math.inf
        places = frozenset(stack["text"] for stack in self._stacks.values() if stack.get("is_waiting"))
        # A wait that comes round each epoch is reported again only when it lasts much longer.
        if places and (places, self._wait["level"]) not in self._reported:
            self._reported.add((places, self._wait["level"]))
            self.tell_all("say", text=self.attempt.report_stall(self._wait["seconds"], self._stacks))
