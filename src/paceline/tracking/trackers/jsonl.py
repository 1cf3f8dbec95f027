"""The built-in tracker: one JSON object a line."""

import json
import os
import re
import tempfile
import time
import zlib
from collections.abc import Mapping
from contextlib import suppress
from io import FileIO
from pathlib import Path
from typing import Any

from paceline.tracking.remote import open_folder
from paceline.tracking.trackers.adapter import Adapter, new_id
from paceline.tracking.trackers.pacing import BETWEEN_UPLOADS, Pace
from paceline.tracking.trackers.values import as_json

_LONGEST_NAME = 200  # bytes, of the 255 that file systems allow


def file_name(project_name: str) -> str:
    safe = re.sub(r"[^\w.-]", "_", project_name).lstrip(".") or "_"
    if len(encoded := safe.encode()) > _LONGEST_NAME:
        safe = f"{encoded[:_LONGEST_NAME].decode(errors='ignore')}-{zlib.crc32(encoded):08x}"
    return f"{safe}.jsonl"


class LocalLines:
    """Each line is handed to the system at once, so that no kind of exit loses it."""

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._begin(FileIO(path, "a+"))

    def _begin(self, file: FileIO) -> None:
        self._file = file
        file.seek(max(file.seek(0, os.SEEK_END) - 1, 0))
        self._is_torn = file.read(1) not in (b"", b"\n")

    def add(self, line: str) -> None:
        data = (f"\n{line}" if self._is_torn else line).encode()
        while (written := self._file.write(data)) < len(data):  # the next write says why, as on a full disk
            self._is_torn, data = True, data[written:]
        self._is_torn = False

    def flush(self) -> None:
        """Nothing is held back."""

    def close(self) -> None:
        self._file.close()


class RemoteLines(LocalLines):
    """Object stores cannot append, so a local copy grows and is uploaded now and then."""

    def __init__(self, url: str) -> None:
        parent, _, name = url.rpartition("/")
        self._system, folder = open_folder(parent)
        self._path = f"{folder}/{name}"
        copy: Any = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._system.invalidate_cache()
        with suppress(FileNotFoundError), self._system.open(self._path, "rb") as earlier:
            copy.write(earlier.read())
        self._begin(copy)
        self._pace, self._is_behind = Pace(BETWEEN_UPLOADS), False

    def add(self, line: str) -> None:
        super().add(line)
        self._is_behind = True
        if self._pace.is_due:
            self.flush()

    def flush(self) -> None:
        if not self._is_behind:
            return
        with self._pace.working():
            self._file.seek(0)
            self._system.pipe_file(self._path, self._file.readall())
        self._is_behind = False

    def close(self) -> None:
        try:
            self.flush()
        finally:
            super().close()


class JsonLinesTracker(Adapter):
    name = "jsonl"
    requires_logging_directory = True
    url_schemes = None

    def __init__(self, run_name: str, logging_dir: str) -> None:
        super().__init__(run_name)
        self.path = f"{logging_dir.rstrip('/')}/logs/{file_name(run_name)}"
        self._keys: dict[str, str] = {}

    def _check(self) -> None:
        self._lines = RemoteLines(self.path) if "://" in self.path else LocalLines(Path(self.path))

    def _open(self, run_id: str | None) -> tuple[Any, str]:
        resumed = {} if run_id is None else {"resumed_from": self._highest_step}
        run_id = run_id or new_id()
        start = {"time": time.time(), "config": as_json(self._config), "project": self.run_name, "run": run_id}
        self._lines.add(json.dumps(start | resumed) + "\n")
        return self.path, run_id

    def _store(self, config: dict[str, Any]) -> None:
        """The first line has it."""

    def log(self, values: Mapping[str, Any], step: int | None = None, **kwargs: Any) -> None:
        """Without the check of the process, which would cost as much as the rest. `Trackers` has made it."""
        self.open()
        self._write(values, self._advance(step), **kwargs)

    def _write(self, values: Mapping[str, Any], step: int, at: float | None = None) -> None:  # type: ignore[override]
        fields, keys = [], self._keys
        for name, value in values.items():
            # Finite numbers under known names are the usual case, and several times faster without `json`.
            if (type(value) is float or type(value) is int) and value - value == 0 and name in keys:
                fields.append(f"{keys[name]}{value!r}")
            else:
                keys[name] = f"{json.dumps(str(name))}: "
                scalars = self._scalars({name: value})
                fields.extend(f"{json.dumps(key)}: {json.dumps(as_json(scalar))}" for key, scalar in scalars)
        self._lines.add(f'{{"step": {step}, "time": {at or time.time():.6f}, "values": {{{", ".join(fields)}}}}}\n')

    def flush(self) -> None:
        if not self._is_finished:
            self.open()
            self._lines.flush()

    def _abandon(self) -> None:
        """The run to continue is in the same file."""

    def _close(self) -> None:
        self._lines.close()
