"""Which machines are in a job, and in what order."""

import socket
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

from paceline.config.settings import show
from paceline.launch.job import Job
from paceline.runtime.links import Link

# A machine that differed in one of these would train something else, and might get no error for it.
_SHARED_SETTINGS = (
    "mixed_precision",
    "gradient_accumulation_steps",
    "split_batches",
    "dispatch_batches",
    "cpu",
    "tune",
    "transport",
    "gradient_compression",
)


def terms_of(job: Job) -> dict[str, Any]:
    """What all machines of a job must have in common."""
    if job.is_one_machine:
        return {}
    return {
        "rdzv_id": job.options.rdzv_id,
        "Paceline": version("paceline"),
        "num_machines": show(job.options.num_machines),
        **{name: getattr(job.config, name) for name in _SHARED_SETTINGS},
    }


@dataclass(eq=False)
class Member:
    """One launcher, as the coordinator sees it."""

    link: Link
    host: str
    processes: int
    claimed_rank: int | None
    is_main: bool
    is_ready: bool = False
    store_port: int | None = None
    is_done: bool = False
    is_warned: bool = False
    """It has had SIGUSR1, which a script is free to ignore."""
    signal: int | None = None
    """The signal that has told it to leave."""
    loss: str | None = None
    """How it was lost."""


class Roster:
    def __init__(self, job: Job) -> None:
        self.fewest, self.most = job.options.num_machines
        self.is_elastic = self.fewest < self.most
        self.members: dict[Link, Member] = {}
        self._terms = terms_of(job)

    def objection(self, newcomer: Member, terms: dict[str, Any]) -> str | None:
        for name, own in self._terms.items():
            if terms.get(name) != own:
                advice = " Run one command on all, or give them one --rdzv_id." * (name == "rdzv_id")
                return f"{newcomer.host} has {name} {terms.get(name)}, but the job's main machine has {own}.{advice}"
        if newcomer.claimed_rank == 0 and not newcomer.is_main:
            return _clash(0, socket.gethostname(), newcomer.host)
        for member in self.members.values():
            if newcomer.claimed_rank is not None and member.claimed_rank == newcomer.claimed_rank:
                return _clash(newcomer.claimed_rank, member.host, newcomer.host)
        others = sum(not member.is_main for member in self.members.values())
        if not newcomer.is_main and others == self.most - 1:
            return f"{newcomer.host} cannot join: the job has its {self.most} machines."
        return None

    def is_stranger(self, terms: dict[str, Any]) -> bool:
        """Whether it belongs to another job, whose mistakes are not this one's."""
        return terms.get("rdzv_id") != self._terms.get("rdzv_id")

    @property
    def has_main(self) -> bool:
        return any(member.is_main for member in self.members.values())

    @property
    def has_enough(self) -> bool:
        members = self.members.values()
        return self.has_main and all(member.is_ready for member in members) and len(members) >= self.fewest

    def in_order(self) -> list[Member]:
        """The main machine, then each at the rank that it claims, and the rest by arrival."""
        members = sorted(self.members.values(), key=lambda member: not member.is_main)
        claimed = {member.claimed_rank: member for member in members if member.claimed_rank is not None}
        free = (member for member in members if member.claimed_rank is None)
        return [claimed.get(rank) or next(free) for rank in range(len(members))]

    def describe(self) -> str:
        members = self.members.values()
        text = f"{len(members)} of {self.fewest} machines have come ({', '.join(each.host for each in members)})"
        ranks = {member.claimed_rank for member in members}
        missing = [] if None in ranks else [str(rank) for rank in range(self.most) if rank not in ranks]
        return text + (f", but not machine rank {', '.join(missing)}" if missing else "")


def _clash(rank: int, one: str, other: str) -> str:
    return (
        f"Two launchers claim machine rank {rank}: on {one} and on {other}. "
        "Give each machine its own --machine_rank, and each job its own --main_process_port."
    )
