"""The one place where a job's fate is decided: who takes part, when it starts, and whether it starts again."""

import math
import secrets
import signal
import socket
import threading
import time
import traceback
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

from paceline.launch.job import Job
from paceline.launch.roster import Member, Roster
from paceline.launch.supervision import Supervision
from paceline.runtime.links import Link, Message

_TICK_SECONDS = 0.25
_DOUBT_SECONDS = 1.0
NOTICE_SECONDS = 10.0
"""After how long a launcher says that it is waiting for others."""


class Outcome(NamedTuple):
    status: int
    report: str = ""


def patience_for(timeout: float) -> float:
    """How long a machine may be silent: well within the timeout, so that it is named before a process gives up."""
    return min(max(timeout / 2, 3.0), 30.0)


def describe_loss(link: Link) -> str:
    return f"it has been silent for {link.patience:g} s" if link.has_fallen_silent else "its launcher has ended"


class Coordinator:
    def __init__(self, job: Job, entrance: socket.socket) -> None:
        """`entrance` listens for launchers, or for a job on one machine is connected to its launcher."""
        self.token = secrets.token_hex(16)
        """By which the launcher of this machine is known."""
        self._job, self._options, self._entrance = job, job.options, entrance
        self._roster = Roster(job)
        self._links: set[Link] = set()
        self._inbox: SimpleQueue[tuple[Link, Message]] = SimpleQueue()
        self._timeout = job.config.timeout
        self._restarts_left = job.options.max_restarts
        self._running: Supervision | None = None
        self._attempts = 0
        self._arrived_at = time.monotonic()
        self._held: list[tuple[Member, dict[str, Any]]] = []
        self._refusal: str | None = None
        threading.Thread(target=self._run, name="paceline-coordinator", daemon=True).start()

    def close(self) -> None:
        with suppress(OSError):
            self._entrance.shutdown(socket.SHUT_RDWR)  # which wakes the thread that accepts
        for link in list(self._links):
            link.close()
        self._entrance.close()

    def _run(self) -> None:
        if self._job.is_one_machine:
            self._take(self._entrance)
        else:
            threading.Thread(target=self._accept, name="paceline-entrance", daemon=True).start()
        try:
            while not (outcome := self._gather() or self._supervise()):
                pass
        except Exception:
            outcome = Outcome(1, f"paceline: the launcher failed:\n{traceback.format_exc()}")
        for member in sorted(self._roster.members.values(), key=lambda each: each.is_main):
            member.link.send("end", **outcome._asdict())

    def _accept(self) -> None:
        while self._entrance.fileno() >= 0:
            try:
                self._take(self._entrance.accept()[0])
            except OSError:  # closed, or a caller hung up
                time.sleep(_TICK_SECONDS)

    def _take(self, connection: socket.socket) -> None:
        link = Link(connection)
        link.patience = patience_for(self._timeout)
        self._links.add(link)
        link.listen(lambda *heard: self._inbox.put(heard), beats=not self._job.is_one_machine)

    def _gather(self) -> Outcome | None:
        roster, began, has_said = self._roster, time.monotonic(), False
        while self._refusal is None or not roster.has_main:  # which may come second, and must hear of it too
            now = time.monotonic()
            is_late = now - began > (self._options.join_timeout or math.inf)
            had_last_call = now - self._arrived_at > self._options.last_call_timeout
            if roster.has_enough and (len(roster.members) == roster.most or had_last_call or is_late or self._attempts):
                return None
            if is_late:
                return Outcome(1, f"paceline: after {self._options.join_timeout:g} s, only {roster.describe()}.")
            if now - began > NOTICE_SECONDS and len(roster.members) < roster.fewest and not has_said:
                has_said = True
                self._tell_all("say", text=f"paceline: waiting. {roster.describe()}.")
            self._hear_next()
        return Outcome(2, self._refusal)

    def _supervise(self) -> Outcome | None:
        self._running = running = Supervision(self._roster.in_order(), self._attempts)
        self._attempts += 1
        while not running.is_over:
            self._hear_next()
            running.keep_time()
        self._running = None
        outcome, leavers = _outcome(running), running.leavers
        if running.members[0] in leavers:
            return outcome
        for member in leavers:
            self._dismiss(member, outcome)
        if leavers and not outcome.status:  # they have saved, but the work is not done
            outcome = Outcome(128 + signal.SIGTERM, f"paceline: the launcher on {leavers[0].host} was told to stop.")
        if (plan := self._plan_restart(running, outcome)) is None:
            return outcome
        report = "" if running.has_only_made_room else outcome.report
        running.tell_all("again", report=f"{report}\npaceline: {plan}.".lstrip())
        return None

    def _plan_restart(self, ended: Supervision, outcome: Outcome) -> str | None:
        """How the job goes on, if it does. An elastic job's change of machines uses up none of `max_restarts`."""
        left, most = len(self._roster.members), self._options.max_restarts
        if ended.changes_machines and self._roster.is_elastic and left >= self._roster.fewest:
            return f"starting again on {left} machine{'s' * (left > 1)}"
        if outcome.status and self._restarts_left and not ended.interrupted:
            self._restarts_left -= 1
            return f"restart {most - self._restarts_left} of {most}"
        return None

    def _dismiss(self, member: Member, outcome: Outcome) -> None:
        member.link.send("end", **outcome._asdict())
        self._roster.members.pop(member.link, None)

    def _hear_next(self) -> None:
        held, self._held = self._held, []
        for newcomer, terms in held:
            if newcomer.link in self._links:
                self._admit(newcomer, terms)
        try:
            link, message = self._inbox.get(timeout=_TICK_SECONDS)
        except Empty:
            return
        if message["kind"] == "closed":
            self._links.discard(link)
            link.close()
        if (member := self._roster.members.get(link)) is None:
            self._greet(link, message)
            return
        match message:
            case {"kind": "ready", "store_port": port}:
                member.is_ready, member.store_port = True, port
            case {"kind": "leaving", "signal": number} if member.is_done and not member.is_main and not member.signal:
                if number != signal.SIGUSR1:  # its part is over, and the others need not start again without it
                    self._dismiss(member, Outcome(0))
                return
            case {"kind": "timeout", "seconds": seconds} if seconds != self._timeout:
                self._timeout = seconds
                for each in self._roster.members:
                    each.patience = patience_for(seconds)
                self._tell_all("patience", seconds=patience_for(seconds))
            case {"kind": "closed"}:
                member.loss = describe_loss(link)
                del self._roster.members[link]
                if member.is_main:
                    raise SystemExit  # ends this thread: nobody is left to decide for
        if self._running and member in self._running.members:
            self._running.hear(member, message)

    def _greet(self, link: Link, message: Message) -> None:
        match message:
            case {"kind": "hello", "host": str(host), "processes": int(count), "terms": dict(terms), "rank": rank}:
                is_main = message.get("token") == self.token
                self._admit(Member(link, host, count, rank, is_main), terms)
            case _:
                link.close()  # a port scanner, or one that was refused

    def _admit(self, newcomer: Member, terms: dict[str, Any]) -> None:
        if objection := self._roster.objection(newcomer, terms):
            if any(link.silence > _DOUBT_SECONDS for link in self._roster.members):  # it may be here in place of that
                self._held.append((newcomer, terms))
                return
            newcomer.link.send("end", status=2, report=f"paceline: {objection}")
            if not self._attempts and not self._roster.is_stranger(terms):  # there is no telling which is right
                self._refusal = f"paceline: {objection}"
            return
        self._roster.members[newcomer.link] = newcomer
        self._arrived_at = time.monotonic()
        newcomer.link.send("welcome", host=socket.gethostname(), patience=patience_for(self._timeout))
        grace = self._options.grace_period
        if self._running and self._running.make_room(self._timeout if grace is None else grace):
            self._tell_all("say", text=f"paceline: {newcomer.host} has come. The processes are asked to save and end.")

    def _tell_all(self, kind: str, **fields: Any) -> None:
        for link in self._roster.members:
            link.send(kind, **fields)


def _outcome(running: Supervision) -> Outcome:
    attempt, failures = running.attempt, running.attempt.failures()
    if interrupted := running.interrupted:
        where = [f"paceline: the launcher on {interrupted[0].host} was interrupted."] * (len(running.members) > 1)
        return Outcome(128 + signal.SIGINT, "\n".join([attempt.report_interruption(), *where]).strip())
    if running.lost:
        lines = [attempt.report()] if attempt.has_cause else []
        for member in running.lost:
            lines.append(f"paceline: lost machine {running.members.index(member)}, {member.host}: {member.loss}.")
        return Outcome(1, "\n".join(lines))
    return Outcome(failures[0][1].exit_status, attempt.report()) if failures else Outcome(0)
