"""Reading `logs/*.jsonl`, which the built-in tracker writes."""

import io
import json
from array import array
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import msgspec
import numpy as np

from paceline.checkpoint.storage import Folder
from paceline.config.errors import PacelineError
from paceline.config.kinds import show_bytes
from paceline.report.timing import Moment, Numbers
from paceline.report.wording import counted

_LARGEST_FILE, _LONGEST_LINE = 8 * 2**30, 2**24
_MOST_NAMES, _TEXTS_KEPT = 10_000, 50
_NOT_FINITE = frozenset(("NaN", "Infinity", "-Infinity"))


class _Values(msgspec.Struct):
    step: float
    values: dict[str, float | str | bool | None]
    time: Moment = 0.0


class _Opening(msgspec.Struct):
    run: str
    project: str
    time: Moment = 0.0
    config: dict[str, Any] | None = None
    resumed_from: float | None = None


class Curve(NamedTuple):
    """In the order of logging."""

    steps: Numbers
    values: Numbers


class Text(NamedTuple):
    step: float
    name: str
    text: str


@dataclass(eq=False)
class Run:
    """One run of the tracker, through all its resumes."""

    project: str
    id: str
    updated: float = 0.0
    config: dict[str, Any] = field(default_factory=dict)
    texts: deque[Text] = field(default_factory=lambda: deque(maxlen=_TEXTS_KEPT))
    pairs: dict[str, "array[float]"] = field(default_factory=dict)
    """For each name: step, value, step, value, and so on."""

    def curve(self, name: str) -> Curve:
        return Curve(*np.frombuffer(self.pairs[name]).reshape(-1, 2).T)

    def rewind(self, step: float) -> None:
        """Forget what came after a checkpoint, since the resumed run logs it again."""
        for name, pairs in list(self.pairs.items()):
            while pairs and pairs[-2] > step:
                del pairs[-2:]
            if not pairs:
                del self.pairs[name]
        while self.texts and self.texts[-1].step > step:
            self.texts.pop()


class _Reader:
    def __init__(self, project: str) -> None:
        self._run = Run(project, "")  # for lines before any opening
        self._runs = {"": self._run}
        self._resumed_from: float | None = None
        self.damaged, self.has_too_many_names = 0, False

    def read(self, lines: Iterable[str]) -> list[Run]:
        decode = msgspec.json.Decoder(_Values).decode
        for line in lines:
            try:
                entry = decode(line)
            except (msgspec.DecodeError, RecursionError):
                self._read_other(line)
            else:
                self._add(entry)
        return [run for run in self._runs.values() if run.id or run.pairs or run.texts]

    def _read_other(self, line: str) -> None:
        try:
            opening = msgspec.convert(json.loads(line), _Opening)
        except (ValueError, RecursionError, msgspec.ValidationError):
            self.damaged += line.endswith("\n") and not line.isspace()  # a live run may be writing its last line
            return
        run = self._run = self._runs.setdefault(opening.run, Run(opening.project, opening.run))
        run.updated, run.config, self._resumed_from = opening.time, opening.config or run.config, opening.resumed_from

    def _add(self, entry: _Values) -> None:
        run, step = self._run, entry.step
        if self._resumed_from is not None:  # only now, so that a start which logs nothing hides nothing
            run.rewind(self._resumed_from)
            self._resumed_from = None
        run.updated, by_name = entry.time, run.pairs
        for name, value in entry.values.items():
            if not isinstance(value, float):
                if value is None:
                    continue
                if isinstance(value, str) and value not in _NOT_FINITE:
                    run.texts.append(Text(step, name, value))
                    continue
                value = float(value)
            if (pairs := by_name.get(name)) is None:
                if len(by_name) == _MOST_NAMES:
                    self.has_too_many_names = True
                    continue
                pairs = by_name[name] = array("d")
            pairs.append(step)
            pairs.append(value)


def read_runs(run: Folder, notes: list[str]) -> list[Run]:
    """The one that was written last comes last. What cannot be read is explained in `notes`."""
    runs, folder = [], run / "logs"
    for name in sorted(each for each in folder.names() if each.endswith(".jsonl") and not each.startswith(".")):
        try:
            runs += _read_file(folder, name, notes)
        except OSError as error:
            notes.append(f"logs/{name} is left out: {error}.")
    return sorted(runs, key=lambda each: each.updated)


def _read_file(folder: Folder, name: str, notes: list[str]) -> list[Run]:
    if (size := folder.size(name)) > _LARGEST_FILE:
        raise PacelineError(
            f"{folder}/{name} has {show_bytes(size)}, and a report reads logs of up to {show_bytes(_LARGEST_FILE)}."
        )
    reader = _Reader(name.removesuffix(".jsonl"))
    with io.TextIOWrapper(folder.open(name), encoding="utf-8-sig", errors="replace") as file:
        runs = reader.read(iter(partial(file.readline, _LONGEST_LINE), ""))
    if size and not runs:
        notes.append(f"logs/{name} is left out: it has no line of Paceline's JSON Lines, in UTF-8.")
    elif reader.damaged:
        notes.append(f"logs/{name} has {counted(reader.damaged, 'damaged line')}, which the report skips.")
    if reader.has_too_many_names:
        notes.append(f"Only the first {_MOST_NAMES:,} names of a run in logs/{name} are read.")
    return runs
