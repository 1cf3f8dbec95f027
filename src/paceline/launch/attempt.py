"""What is known of one run of a job's processes, and how to say it."""

import signal
import textwrap
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from paceline.config.errors import name_processes, ranks_by_side
from paceline.runtime.links import Message

_DEATH_LAG = 1.0  # a death is heard of later than the errors that it causes
_MOST_OTHERS = 5


@dataclass
class Ending:
    """How one process ended."""

    status: int
    at: float = field(default_factory=time.monotonic)
    site: str = ""
    details: str = ""
    has_lost_peer: bool = False
    is_after_stop: bool = False
    has_exited: bool = False
    was_forced: bool = False
    lacked_memory: bool = False

    @property
    def is_consequence(self) -> bool:
        return self.has_lost_peer or self.is_after_stop

    @property
    def exit_status(self) -> int:
        if self.status < 0 and self.was_forced:
            return 128 + signal.SIGTERM
        return 128 - self.status if self.status < 0 else self.status

    @property
    def blame(self) -> tuple[bool, float]:
        """Sorts the cause first. An abort is as often a library's answer to a lost peer."""
        was_killed = self.status < 0 and self.status != -signal.SIGABRT and not self.is_consequence
        return self.is_consequence, self.at - _DEATH_LAG * was_killed

    def describe(self) -> str:
        if self.status == -signal.SIGKILL and self.was_forced:
            return "had not ended in time after SIGTERM, and was killed"
        if self.status == -signal.SIGKILL and self.lacked_memory:
            return "was killed by the kernel for lack of memory"
        if self.status < 0:
            return f"was killed by {_signal_name(-self.status)}"
        at = f" at {self.site}" if self.site else ""
        if self.status == 0:
            return f"had ended{at or ' with status 0'}"
        return f"failed with status {self.status}{at}" if self.site or not self.details else "failed"


class Attempt:
    def __init__(self, hosts: list[str]) -> None:
        self.hosts = hosts
        """The host of each process."""
        self.endings: dict[int, Ending] = {}
        self.is_stopping = False
        """Whether the processes have been told to end, after which their failures are nobody's cause."""
        self.expects_sigterm = False

    def note(self, message: Message) -> None:
        """Take in an "ended" from a script, or an "exited" from its keeper."""
        rank, status = message["rank"], message["status"]
        known = self.endings.get(rank)
        if known is None or (status and not known.status):
            known = self.endings[rank] = Ending(status, details=message.get("dump", "").rstrip())
            known.is_after_stop = self.is_stopping or (self.expects_sigterm and status == -signal.SIGTERM)
        for name in ("site", "details", "has_lost_peer", "was_forced", "lacked_memory"):
            setattr(known, name, message.get(name, getattr(known, name)))
        known.has_exited = message["kind"] == "exited"

    def failures(self) -> list[tuple[int, Ending]]:
        """The cause first."""
        return sorted(((rank, each) for rank, each in self.endings.items() if each.status), key=lambda x: x[1].blame)

    @property
    def has_cause(self) -> bool:
        """Whether a process has failed of itself."""
        return any(each.status and not each.is_consequence for each in self.endings.values())

    def report_lingering(self) -> str:
        rank, first = self.failures()[0]
        return f"paceline: {self.name([rank])} {_gist(first)}\npaceline: waiting for it to exit."

    def report(self) -> str:
        """The first failure, with its traceback last. Of the others, only what it did not cause."""
        (rank, first), *others = self.failures()
        lines = []
        if first.is_consequence:
            lines += self._grouped({r: each.describe() + "." for r, each in self.endings.items() if not each.status})
        causes = {
            other: "failed in the same way." if _gist(each) == _gist(first) else f"also {_gist(each)}"
            for other, each in others
            if not each.is_consequence
        }
        lines += self._grouped(causes)[:_MOST_OTHERS]
        if first.lacked_memory and "killed" in first.details.lower():  # such as a loader worker
            lines.append(f"paceline: the kernel has just killed a process on {self.hosts[rank]} for lack of memory.")
        headline = f"paceline: {self.name([rank])} {first.describe()}{' first' if causes and first.details else ''}"
        return "\n".join([*lines, f"{headline}:\n{first.details}" if first.details else f"{headline}."])

    def report_interruption(self) -> str:
        """Where each was, and then any error: one that came before is often why the user has interrupted."""
        places = {rank: each.details for rank, each in self.endings.items() if each.details and each.status == 130}
        errors = {rank: each for rank, each in self.failures() if each.details and rank not in places}
        own = {rank: f"{each.describe()}:\n{each.details}" for rank, each in errors.items() if not each.has_lost_peer}
        return "\n".join(
            self._grouped({rank: f"interrupted:\n{text}" for rank, text in places.items()}) + self._grouped(own)
        )

    def report_stall(self, seconds: float, stacks: Mapping[int, Message]) -> str:
        places = {rank: self._place(rank, stacks.get(rank)) for rank in range(len(self.hosts))}
        groups = sorted(ranks_by_side(places).items(), key=lambda group: not group[0].startswith("waiting"))
        lines = (textwrap.indent(f"{self.name(ranks)}: {place}", "  ") for place, ranks in groups)
        return "\n".join([f"paceline: a process has waited {seconds:.0f} s for the others. Where each one is:", *lines])

    def name(self, ranks: list[int]) -> str:
        hosts = list(dict.fromkeys(self.hosts[rank] for rank in ranks))
        where = f" on {', '.join(hosts) if len(hosts) <= 3 else f'{len(hosts)} machines'}"
        return name_processes(ranks) + (where if len(set(self.hosts)) > 1 else "")

    def _grouped(self, sides: Mapping[int, Any]) -> list[str]:
        return [f"paceline: {self.name(ranks)} {side}" for side, ranks in ranks_by_side(sides).items()]

    def _place(self, rank: int, stack: Message | None) -> str:
        if (ending := self.endings.get(rank)) and not (stack and stack["text"]):
            return ending.describe()
        if stack is None or (stack.get("is_silent") and not stack["text"]):
            return "not answering: stopped, stuck in the kernel, or cut off"
        doing = "waiting" if stack.get("is_waiting") else "in native code" if stack.get("is_silent") else "not waiting"
        return f"{doing}\n{stack['text']}".rstrip()


def _gist(ending: Ending) -> str:
    last_line = ending.details.rpartition("\n")[2].strip()
    return ending.describe() + (f": {textwrap.shorten(last_line, 200)}" if last_line and ending.status > 0 else ".")


def _signal_name(number: int) -> str:
    return signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"
