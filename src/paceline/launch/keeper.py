"""The parent of one machine's workers, for one attempt.

It imports torch once and forks them, serves their store, and passes on what they do. It is a process of its own so
that it outlives a launcher that is killed, and can then end every descendant.
"""

import json
import math
import os
import resource
import signal
import socket
import sys
import threading
import time
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, NoReturn

from paceline.config.signals import STOP_SIGNALS
from paceline.launch import family, preloading, worker
from paceline.launch.child import Child
from paceline.launch.memory_kills import MemoryKills
from paceline.launch.output import Output
from paceline.launch.program import Program
from paceline.runtime.links import Link, Message

# A scheduler sends these to every process of a job. The keeper acts only on the launcher's word.
_UNHEARD = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2}
_TICK_SECONDS = 0.25
_ANSWER_SECONDS = 2.0


def main(connection: socket.socket, listener: socket.socket | None, program: Program) -> None:
    """Returns only in a worker."""
    signal.pthread_sigmask(signal.SIG_BLOCK, _UNHEARD)
    launcher = os.getppid()
    with connection.makefile("rb", buffering=0) as lines:
        plan = json.loads(lines.readline() or sys.exit())
    family.adopt_orphans()
    is_preloaded = bool(plan["prologue"]) and preloading.preload(plan["prologue"], program.folder)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):  # each worker takes a few descriptors
        resource.setrlimit(resource.RLIMIT_NOFILE, (limits[1], limits[1]))
    children: list[Child] = []
    for variables in plan["workers"]:
        rank = int(variables["RANK"])
        child = Child(rank, Output(rank, plan["log_dir"], plan["tee"]))
        if child.fork():
            for each in filter(None, (connection, listener)):
                each.close()
            for sibling in children:
                sibling.forget()
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
            child.become(program, variables, is_preloaded)
            return
        children.append(child)
    Keeper(Link(connection), children, launcher, plan, program).run(listener)


class Keeper:
    def __init__(self, link: Link, children: list[Child], launcher: int, plan: Message, program: Program) -> None:
        self._link, self._children, self._launcher = link, children, launcher
        self._by_pid = {child.pid: child for child in children}
        self._by_link = {child.link: child for child in children}
        self._inbox: SimpleQueue[tuple[Link | None, Message]] = SimpleQueue()
        self._memory_kills = MemoryKills()
        self._kill_at = math.inf
        self._asked_at = self._dumped_at = math.inf
        self._stall_seconds, self._timeout = plan["stall_seconds"], plan["timeout"]
        self._has_killed = self._must_sweep = False
        self._has_wrappers, self._is_asked_to_stop = program.kind == "executable", False
        self._orphans: set[int] = set()
        self._held_back: list[tuple[Child, Message]] = []
        self._store: Any = None

    def run(self, listener: socket.socket | None) -> NoReturn:
        is_released = False
        try:
            self._start_threads(listener)
            while os.getppid() == self._launcher:  # a fork of the launcher may keep the link open after it
                with suppress(Empty):
                    source, message = self._inbox.get(timeout=_TICK_SECONDS)
                    if source is self._link and message["kind"] in ("release", "closed"):
                        is_released = message["kind"] == "release"
                        break
                    self._hear(source, message)
                self._keep_time()
        except BaseException:
            sys.excepthook(*sys.exc_info())
        finally:
            if not is_released:  # after a success, what the script has left running is its own business
                self._signal(signal.SIGKILL)
                family.end_descendants()
            os._exit(0)

    def _start_threads(self, listener: socket.socket | None) -> None:
        for link in (self._link, *self._by_link):
            link.listen(lambda source, message: self._inbox.put((source, message)))
        for child in self._children:
            child.output.start()
        threading.Thread(target=self._reap, daemon=True).start()
        if listener is not None:
            threading.Thread(target=self._serve_store, args=(listener,), daemon=True).start()

    def _serve_store(self, listener: socket.socket) -> None:
        from paceline.runtime import store  # imports torch, unless the prologue has

        self._store = store.serve(listener)

    def _reap(self) -> None:
        with suppress(ChildProcessError):
            while True:
                pid, status = os.wait()
                if child := self._by_pid.pop(pid, None):
                    child.link.drain()
                    self._inbox.put((child.link, {"kind": "exited", "status": os.waitstatus_to_exitcode(status)}))

    def _hear(self, source: Link | None, message: Message) -> None:
        match message:
            case {"kind": "signal", "number": signal.SIGSTOP | signal.SIGCONT | signal.SIGINT as number}:
                family.signal_descendants(number)  # as a terminal would
            case {"kind": "signal", "number": number}:
                self._is_asked_to_stop = True
                self._signal(number)
            case {"kind": "exited", "status": status} if (
                self._has_wrappers and self._is_asked_to_stop and -status in STOP_SIGNALS
            ):
                self._outlast(self._by_link[source], message)  # type: ignore[index]
            case {"kind": "terminate"}:
                for child in self._children:
                    if not child.has_ended_script:  # the others are in their exit handlers
                        child.signal(signal.SIGTERM)
            case {"kind": "kill_after", "seconds": seconds}:
                self._kill_at = min(self._kill_at, time.monotonic() + seconds)
            case {"kind": "where"}:
                self._asked_at = time.monotonic()
                for child in self._children:
                    child.is_asked = child.is_running
                    child.link.send("where")
            case {"kind": kind} if source in self._by_link and kind != "closed":
                self._pass_on(self._by_link[source], message)

    def _pass_on(self, child: Child, message: Message) -> None:
        if message["kind"] == "waiting":
            # Before the timeout in any case, while there is still something to see.
            if not child.is_newly_stalled(message["seconds"], min(self._stall_seconds, self._timeout / 2)):
                return
            message["level"] = child.stall_level
        elif message["kind"] == "timeout":
            self._timeout = message["seconds"]
        elif message["kind"] == "stack":
            child.is_asked = False
        elif message["kind"] == "ended":
            child.has_ended_script, child.last_words = True, message.get("details", child.last_words)
        elif message["kind"] == "exited":
            child.is_running = child.is_asked = False
            message |= {"was_forced": self._has_killed, "dump": child.take_dump()}
            if message["status"]:
                self._must_sweep = True
                message["lacked_memory"] = self._memory_kills.happened()
                child.last_words = child.last_words or message["dump"].rstrip()
        self._link.send(**message, rank=child.rank)
        if message["kind"] == "exited" and not any(each.is_running for each in self._children):
            self._finish()

    def _outlast(self, child: Child, message: Message) -> None:
        """A shell script dies of the signal. What it was running gets it too, and has its time to save."""
        for orphan in family.children() - self._by_pid.keys() - self._orphans:
            self._orphans.add(orphan)
            with suppress(ProcessLookupError):
                os.kill(orphan, -message["status"])
        self._held_back.append((child, message))

    def _finish(self) -> None:
        if self._must_sweep:
            family.end_descendants()  # before the report, so that nothing is printed after it
        for child in self._children:
            child.output.finish(child.last_words and f"{child.last_words}\n")
        self._link.send("done")

    def _keep_time(self) -> None:
        now = time.monotonic()
        self._memory_kills.sample()
        if now >= self._kill_at:
            self._kill_at, self._has_killed = math.inf, True
            self._signal(signal.SIGKILL)
        while self._held_back and (self._has_killed or not self._orphans & family.children()):
            self._pass_on(*self._held_back.pop())
        silent = [child for child in self._children if child.is_asked]
        if now > self._dumped_at + _TICK_SECONDS:
            self._dumped_at = math.inf
            for child in silent:
                self._pass_on(child, {"kind": "stack", "text": child.take_dump(), "is_silent": True})
        elif now > self._asked_at + _ANSWER_SECONDS:
            # Not the first resort: reading a stack from a signal handler is safe only while it stands still.
            self._asked_at, self._dumped_at = math.inf, now
            for child in silent:
                child.signal(worker.DUMP_SIGNAL)

    def _signal(self, number: int) -> None:
        for child in self._children:
            child.signal(number)


if __name__ == "__main__":
    _connection, _listener = (socket.socket(fileno=int(each)) if each else None for each in sys.argv[1:3])
    assert _connection is not None
    main(_connection, _listener, Program(sys.argv[3], sys.argv[4:]))  # type: ignore[arg-type]
