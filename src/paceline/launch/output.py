"""Copying a process's output to its log file and to the screen."""

import os
import re
import select
import sys
import tempfile
import threading
from pathlib import Path

from paceline.config.errors import PacelineError

_LINE_START = re.compile(rb"(?<=[\r\n])(?=[^\n])")  # a progress bar begins its line again with \r
_CHUNK = 65536
_screen = threading.Lock()


def prepare_logs(folder: str) -> None:
    try:
        Path(folder).mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise PacelineError(f"Cannot write logs in {folder}: {error.strerror}.") from None


class Output:
    """Without a log or a label, a process writes to the screen itself, and so can tell that it is a terminal."""

    def __init__(self, rank: int, log_dir: str | None, tee: int) -> None:
        self._log = Path(log_dir, f"process_{rank}.log") if log_dir else None
        self._labels = {
            stream: b"[%d] " % rank if tee & stream else b"" for stream in (1, 2) if log_dir or tee & stream
        }
        self._pipes = {stream: os.pipe() for stream in self._labels}
        self._is_ending = False
        self._pumps: list[threading.Thread] = []

    def take_over(self) -> None:
        """In the process itself."""
        for stream, (reading, writing) in self._pipes.items():
            os.dup2(writing, stream)
            os.close(reading)
            os.close(writing)

    def hand_over(self) -> None:
        """In its parent, after the fork."""
        for _, writing in self._pipes.values():
            os.close(writing)

    def forget(self) -> None:
        """In a later sibling."""
        for reading, _ in self._pipes.values():
            os.close(reading)

    def start(self) -> None:
        self._pumps = [threading.Thread(target=self._pump, args=(stream,), daemon=True) for stream in self._pipes]
        for pump in self._pumps:
            pump.start()

    def finish(self, last_words: str) -> None:
        self._is_ending = True
        for pump in self._pumps:
            pump.join()
        self._write_log(last_words.encode(errors="replace"))

    def _pump(self, stream: int) -> None:
        reading, label, held = self._pipes[stream][0], self._labels[stream], b""
        poll = select.poll()
        poll.register(reading, select.POLLIN)
        is_mid_line, last_reads = False, 16  # a process that was left behind may hold the pipe open, and write on
        while last_reads:
            is_ending = self._is_ending
            last_reads -= is_ending
            is_ready = bool(poll.poll(100))
            data = os.read(reading, _CHUNK) if is_ready else b""
            self._write_log(data)
            # A label needs whole lines. What stays unfinished for a moment, such as a prompt, is shown as it is.
            held += data
            whole = held.rfind(b"\n") + 1
            can_wait = label and data and len(held) - whole < _CHUNK and b"\r" not in held[whole:]
            end = whole if can_wait else len(held)
            if end:
                text = held[:end] if is_mid_line else label + held[:end]
                if not _show(stream, _LINE_START.sub(label, text)):
                    os.close(reading)  # so that the process learns of it, as it would without a log or a label
                    return
                held, is_mid_line = held[end:], not text.endswith((b"\n", b"\r"))
            if not data and (is_ready or is_ending):
                return

    def _write_log(self, data: bytes) -> None:
        if (path := self._log) and data:
            try:
                with path.open("ab") as log:
                    log.write(data)
            except OSError as error:  # a full disk must not end the training
                self._log = None
                print(f"paceline: cannot write {path} any more: {error.strerror}.", file=sys.stderr)


def _show(stream: int, data: bytes) -> bool:
    """False if nobody reads the screen any more."""
    with _screen:
        while data:
            try:
                data = data[os.write(stream, data) :]
            except BlockingIOError:
                select.select([], [stream], [])
            except OSError:
                return False
    return True
