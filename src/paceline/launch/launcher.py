"""One machine's part in a job: it starts a keeper for each attempt, and stands between that and the coordinator."""

import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from queue import SimpleQueue

from paceline.config.signals import INSISTING_SECONDS, STOP_SIGNALS
from paceline.launch.coordinator import Outcome, describe_loss
from paceline.launch.crew import Crew
from paceline.launch.job import Job
from paceline.launch.meeting import Inbox, Meeting
from paceline.launch.output import prepare_logs
from paceline.runtime.links import Message

_INTERRUPT_SECONDS = 30.0
_HINT_SECONDS = 3.0
_LAST_WORD_SECONDS = 10.0


def launch(job: Job) -> int:
    """Run the job as the `paceline` command does: passing signals on, and ending with a report."""
    with ExitStack() as cleanup:
        launcher = Launcher(job, cleanup)
        with launcher.hearing_signals():
            outcome = launcher.run()
            launcher.conclude(outcome)
    return outcome.status


class Launcher:
    def __init__(self, job: Job, cleanup: ExitStack, relays_output: bool = False) -> None:
        """`relays_output` sends what the processes print through `sys.stdout` and `sys.stderr`."""
        self._job, self._relays_output = job, relays_output
        self._inbox: Inbox = SimpleQueue()
        self._crew: Crew | None = None
        self._listener: socket.socket | None = None
        self._signal: int | None = None
        self._terminated_at: float | None = None
        self._interruptions = 0
        self._has_lost_main = False
        if job.options.log_dir:
            prepare_logs(job.options.log_dir)
        self._meeting = Meeting(job, self._inbox, _say, cleanup)
        self._link = self._meeting.link

    def run(self) -> Outcome:
        outcome = None
        try:
            outcome = self._obey(self._meeting.answer)
            while outcome is None:
                source, message = self._inbox.get()
                if source is None:
                    outcome = self._hear_signal(message["number"])
                elif source is self._link:
                    outcome = self._obey(message)
                elif self._crew and source is self._crew.link:
                    outcome = self._pass_up(self._crew, message)
        finally:
            self._dismiss(release=outcome is not None and outcome.status == 0)
        return outcome

    def say_once(self, text: str) -> None:
        """A scheduler puts all machines' output on one screen."""
        if self._meeting.is_main or self._has_lost_main or not self._job.task:
            _say(text)

    def conclude(self, outcome: Outcome) -> None:
        self.say_once(outcome.report)
        if outcome.status and self._job.task and not self._meeting.is_main:  # mpirun would kill it mid-report
            self._link.wait_closed(_LAST_WORD_SECONDS)

    @contextmanager
    def hearing_signals(self) -> Iterator[None]:
        def hear(number: int, _: object) -> None:
            self._inbox.put((None, {"number": number}))

        earlier = {number: signal.signal(number, hear) for number in (signal.SIGINT, signal.SIGTSTP, *STOP_SIGNALS)}
        try:
            yield
        finally:
            for number, handler in earlier.items():
                # A late repeat must not turn a clean exit into a kill.
                signal.signal(number, signal.SIG_IGN if number in STOP_SIGNALS else handler)

    def _obey(self, message: Message) -> Outcome | None:
        match message:
            case {"kind": "welcome"}:
                self._get_ready()
            case {"kind": "start"}:
                listener, self._listener = self._listener, None
                self._crew = Crew(self._job, message, self._meeting.main_address, listener, self._relays_output)
                self._crew.link.listen(lambda *heard: self._inbox.put(heard))
            case {"kind": "terminate" | "kill_after" | "where"} if self._crew:
                self._crew.link.send(**message)
            case {"kind": "say", "text": text}:
                self.say_once(text)
            case {"kind": "patience", "seconds": seconds}:
                self._link.patience = seconds
            case {"kind": "again", "report": report}:
                self._dismiss()
                if self._signal:  # which the coordinator had not yet heard of
                    return Outcome(128 + self._signal)
                self.say_once(report)
                self._get_ready()
            case {"kind": "end", "status": status, "report": report}:
                return Outcome(status, report)
            case {"kind": "closed"}:
                self._has_lost_main = True
                return Outcome(1, f"paceline: lost machine 0, {self._meeting.main_host}: {describe_loss(self._link)}.")
        return None

    def _pass_up(self, crew: Crew, message: Message) -> Outcome | None:
        if message["kind"] == "closed":
            return Outcome(1, f"paceline: the parent of this machine's processes {crew.describe_end()}.")
        self._link.send(**message)
        return None

    def _hear_signal(self, number: int) -> Outcome | None:
        tell = self._crew.link.send if self._crew else lambda *_, **__: None
        if number == signal.SIGTSTP:  # the processes are in a session of their own, which Ctrl-Z does not reach
            tell("signal", number=signal.SIGSTOP)
            os.kill(os.getpid(), signal.SIGSTOP)
            tell("signal", number=signal.SIGCONT)
            return None
        self._interruptions += number == signal.SIGINT
        if self._crew is None or self._interruptions > 2:
            return Outcome(128 + number)
        if number == signal.SIGINT and self._interruptions == 2:
            tell("kill_after", seconds=0)
            return None
        self._link.send("leaving", signal=number)
        self._signal = self._signal if number == signal.SIGUSR1 else number
        tell("signal", number=number)
        if number == signal.SIGINT:
            tell("kill_after", seconds=_INTERRUPT_SECONDS)
            hint = {"kind": "say", "text": "paceline: waiting for the processes to end. Ctrl-C again kills them."}
            timer = threading.Timer(_HINT_SECONDS, self._inbox.put, [(self._link, hint)])
            timer.daemon = True
            timer.start()
        elif number == signal.SIGTERM:
            self._terminated_at = self._terminated_at or time.monotonic()
            is_insisting = time.monotonic() - self._terminated_at > INSISTING_SECONDS
            if is_insisting or self._job.options.grace_period is not None:
                tell("kill_after", seconds=0 if is_insisting else self._job.options.grace_period)
        return None

    def _get_ready(self) -> None:
        self._listener = self._meeting.listen_for_store()
        self._link.send("ready", store_port=self._listener and self._listener.getsockname()[1])

    def _dismiss(self, release: bool = False) -> None:
        crew, self._crew = self._crew, None
        if crew is not None:
            crew.dismiss(release)
        if self._listener is not None:
            self._listener.close()


def _say(text: str) -> None:
    if text:
        print(text.rstrip(), file=sys.stderr, flush=True)
