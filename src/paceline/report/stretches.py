"""The part of a process's intervals that says how the job runs, without its warm-up and its end."""

from dataclasses import dataclass

import numpy as np

from paceline.report.timing import COLUMNS, PHASES, Numbers, Process, Start

LEAST_SECONDS, LEAST_BATCHES = 2.0, 10
_LEAST_INTERVALS = 3
_WARM_UP_SHARE, _LONGEST_WARM_UP = 0.1, 60.0


@dataclass(frozen=True)
class Stretch:
    """Some intervals of one process."""

    process: Process
    columns: dict[str, Numbers]

    def __len__(self) -> int:
        return len(self.columns["end"])

    @property
    def rank(self) -> int:
        return self.process.process

    @property
    def lengths(self) -> Numbers:
        lengths: Numbers = np.sum([self.columns[phase] for phase in PHASES], axis=0)
        return lengths

    @property
    def seconds(self) -> float:
        return self.total(*PHASES)

    @property
    def turns(self) -> float:
        """Of the script's loop: its batches, or without a prepared loader its steps."""
        return max(self.total("batches"), self.total("steps"))

    def total(self, *names: str) -> float:
        return float(sum(self.columns[name].sum() for name in names))

    def share(self, *phases: str) -> float:
        return self.total(*phases) / (self.seconds or 1)

    def each_turn(self, *phases: str) -> float:
        return self.total(*phases) / (self.turns or 1)

    def only(self, chosen: np.ndarray) -> "Stretch":
        return Stretch(self.process, {name: column[chosen] for name, column in self.columns.items()})

    def parts(self, count: int) -> list["Stretch"]:
        """Of equally many intervals, so that a single long pause falls in one part."""
        return [self.only(indices) for indices in np.array_split(np.arange(len(self)), count)]


def whole(process: Process) -> Stretch:
    return Stretch(process, {name: process.column(name) for name in COLUMNS})


def steady(process: Process) -> Stretch | None:
    """None if it is too short to judge."""
    everything = whole(process)
    ends, steps, batches = (everything.columns[name] for name in ("end", "steps", "batches"))
    if not len(busy := np.flatnonzero(steps + batches)):
        return None
    # The first step holds set-up and compiling. The last interval holds whatever the script does after its loop.
    first, last = np.flatnonzero(steps)[0] if steps.any() else busy[0], busy[-1]
    warm = ends[first] + min((ends[last] - ends[first]) * _WARM_UP_SHARE, _LONGEST_WARM_UP)
    numbers = np.arange(len(ends))
    kept = everything.only((ends > warm) & (numbers > first) & (numbers < last) & (everything.columns["loads"] == 0))
    is_enough = kept.seconds >= LEAST_SECONDS and kept.turns >= LEAST_BATCHES and len(kept) >= _LEAST_INTERVALS
    return kept if is_enough else None


def steady_stretches(start: Start) -> list[Stretch]:
    """One for each process that can be judged."""
    return [stretch for stretch in map(steady, start.processes) if stretch is not None]
