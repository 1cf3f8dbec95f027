"""One worker, as its keeper sees it."""

import linecache
import os
import re
import signal
import socket
import sys
import tempfile
from contextlib import suppress
from typing import NoReturn

from paceline.config import environment
from paceline.launch import family, preloading, worker
from paceline.launch.output import Output
from paceline.launch.program import Program
from paceline.runtime.links import Link

_RUNNERS = (worker.LAUNCH_FOLDER, "<frozen runpy")
_DUMPED_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)


class Child:
    def __init__(self, rank: int, output: Output) -> None:
        self.rank, self.output = rank, output
        self.pid = 0
        self.is_running = True
        self.is_asked = False
        """Whether it has yet to say where it is."""
        self.has_ended_script = False
        self.stall_level, self._waited = 0, 0.0
        self.last_words = ""
        ours, self._theirs = socket.socketpair()
        self.link = Link(ours)
        self._dump = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 (open for as long as the keeper lives)

    def fork(self) -> bool:
        """Return True in the new process."""
        self.pid = os.fork()
        if self.pid:
            self._theirs.close()
            self.output.hand_over()
        return not self.pid

    def forget(self) -> None:
        """In a later sibling."""
        self.link.socket.close()
        self._dump.close()
        self.output.forget()

    def become(self, program: Program, variables: dict[str, str], is_preloaded: bool) -> None:
        """In the new process. Returns when the script has ended, so that Python can shut down as usual."""
        family.die_with_parent()
        environment.update(variables)
        self.output.take_over()
        self.link.socket.close()
        descriptors = self._theirs.detach(), os.dup(self._dump.fileno())
        self._dump.close()
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        if is_preloaded:
            preloading.part_ways()
            worker.run(program, *descriptors)
        elif program.kind == "executable":
            _execute(program.command)
        else:
            for descriptor in descriptors:
                os.set_inheritable(descriptor, True)
            runner = [sys.executable, "-u", "-P", "-m", worker.__name__, *map(str, descriptors)]
            _execute([*runner, program.kind, *program.command])

    def signal(self, number: int) -> None:
        if self.is_running:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def is_newly_stalled(self, seconds: float, stall_seconds: float) -> bool:
        """True as a wait passes `stall_seconds`, again as it passes four times that, and so on."""
        self.stall_level = self.stall_level if seconds > self._waited else 0
        self._waited = seconds
        is_due = seconds >= stall_seconds * 4**self.stall_level
        self.stall_level += is_due
        return bool(is_due)

    def take_dump(self) -> str:
        """The stack that `faulthandler` last wrote, in the form of a traceback."""
        self._dump.seek(0)
        text = self._dump.read().decode(errors="replace")
        self._dump.seek(0)
        self._dump.truncate()
        frames = [frame for frame in _DUMPED_FRAME.findall(text) if not frame[0].startswith(_RUNNERS)]
        return "".join(
            f'  File "{path}", line {line}, in {function}\n    {linecache.getline(path, int(line)).strip()}\n'
            for path, line, function in reversed(frames)
        )


def _execute(command: list[str]) -> NoReturn:
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # which Python ignores, and other programs would inherit so
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        print(f"paceline: cannot run {command[0]}: {error.strerror}.", file=sys.stderr)
        os._exit(126)
