"""Reading `timing/<start>/<process>.json`."""

import json
import re
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from paceline.checkpoint.storage import Folder
from paceline.config.errors import PacelineError
from paceline.config.kinds import show_bytes

FORMAT = 1
PHASES = ("data", "compute", "communication", "waiting", "optimizer", "checkpoint")
SILENCE = 30.0
"""After how many seconds without a write a process that says "running" is no longer believed."""

COLUMNS = ("end", "steps", "batches", "saves", "loads", *PHASES, "memory", "device_memory")
_LARGEST_FILE = 16 * 2**20
_MOST_FILES = 4096  # once as many are read, older starts are left out

Numbers = NDArray[np.float64]
Moment = Annotated[float, msgspec.Meta(ge=0, le=1e11)]
_Amount = Annotated[float, msgspec.Meta(ge=-1, le=1e18)]  # a remainder may round to just below zero
_Count = Annotated[int, msgspec.Meta(ge=0, le=2**24)]


class Process(msgspec.Struct):
    """One file."""

    process: _Count
    processes: _Count
    began: Moment
    updated: Moment
    state: Literal["running", "ended", "failed"]
    intervals: dict[str, list[_Amount]]
    host: str = ""
    device: str = ""
    transport: str = ""
    script: str | None = None
    error: str | None = None
    restarts: _Count = 0
    settings: dict[str, Any] = {}
    versions: dict[str, Any] = {}
    loader_workers: int | None = None

    def __post_init__(self) -> None:
        if missing := [name for name in COLUMNS if name not in self.intervals]:
            raise ValueError(f"its intervals have no {missing[0]}")
        if len({len(self.intervals[name]) for name in COLUMNS}) > 1:
            raise ValueError("its intervals are lists of different lengths")
        if self.process >= self.processes:
            raise ValueError(f"it is of process {self.process}, in a job of {self.processes}")

    def column(self, name: str) -> Numbers:
        return np.maximum(np.array(self.intervals[name], dtype=np.float64), 0)

    def total(self, name: str) -> float:
        return sum(self.intervals[name])

    def peak(self, name: str) -> float:
        return max(self.intervals[name], default=0)


@dataclass(frozen=True)
class Start:
    """One start of the job. A restart or a rerun is another."""

    processes: list[Process]
    """Those whose files could be read, in order. At least one."""

    @property
    def first(self) -> Process:
        return self.processes[0]

    @property
    def began(self) -> float:
        return min(each.began for each in self.processes)

    @property
    def updated(self) -> float:
        return max(each.updated for each in self.processes)

    @property
    def has_ended(self) -> bool:
        return all(each.state == "ended" for each in self.processes)

    def failure(self) -> Process | None:
        """The process whose own error came first. One that only lost the others comes last."""
        failed = (each for each in self.processes if each.state == "failed")
        return min(failed, key=lambda each: (has_lost_peer(each), each.updated), default=None)

    def unended(self) -> list[Process]:
        return [each for each in self.processes if each.state == "running"]

    def silent(self, now: float) -> list[Process]:
        return [each for each in self.unended() if now - each.updated > SILENCE]


def has_lost_peer(process: Process) -> bool:
    return (process.error or "").startswith("PeerLostError")


def read_starts(run: Folder, notes: list[str]) -> list[Start]:
    """Oldest first. What cannot be read is explained in `notes`."""
    starts: list[Start] = []
    names, files = sorted((run / "timing").names()), 0
    while names and files < _MOST_FILES:
        if processes := _read_start(run / "timing" / (name := names.pop()), f"timing/{name}", notes):
            starts.insert(0, Start(processes))
            files += len(processes)
    if names:
        notes.append(f"The {len(names)} oldest starts are left out, since the others have {files:,} files.")
    return starts


def _read_start(folder: Folder, label: str, notes: list[str]) -> list[Process]:
    processes = {}
    for name in sorted(each for each in folder.names() if re.fullmatch(r"[0-9]+\.json", each)):
        try:
            process = _read_process(folder, name)
        except (OSError, ValueError, RecursionError, msgspec.ValidationError) as error:
            notes.append(f"{label}/{name} is left out: {error}.")
        else:
            processes[process.process] = process
    return [processes[rank] for rank in sorted(processes)]


def _read_process(folder: Folder, name: str) -> Process:
    if folder.size(name) > _LARGEST_FILE:
        raise ValueError(f"it is larger than {show_bytes(_LARGEST_FILE)}")
    try:
        content = json.loads(folder.read(name))
    except ValueError as error:
        raise ValueError(f"it is not JSON ({error})") from None
    if not isinstance(content, dict) or type(content.get("format")) is not int:
        raise ValueError("it is not a timing file of Paceline's")
    if content["format"] > FORMAT:
        raise PacelineError(
            f"{folder}/{name} has timing format {content['format']}, and this Paceline reads format {FORMAT}. "
            "Upgrade Paceline."
        )
    return msgspec.convert(content, Process)
