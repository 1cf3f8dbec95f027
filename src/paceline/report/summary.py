"""All that a report says of a run, whether in the terminal or on the page."""

import math
import time
from dataclasses import dataclass
from functools import cached_property

from paceline.checkpoint.storage import Folder, failing_as
from paceline.config.errors import PacelineError, name_processes
from paceline.config.kinds import show_bytes
from paceline.report import health, stretches
from paceline.report.finding import Finding
from paceline.report.logs import Run, read_runs
from paceline.report.slowness import find_slowness
from paceline.report.stretches import Stretch
from paceline.report.timing import PHASES, Start, read_starts
from paceline.report.wording import counted, printable, show_moment, show_number, show_seconds

_MOST_NOTES = 10


@dataclass(frozen=True)
class Summary:
    """Its texts come from the run's files: pass each through `printable` to show it."""

    location: str
    starts: list[Start]
    runs: list[Run]
    notes: list[str]
    """What could not be read."""
    now: float

    @property
    def latest(self) -> Start | None:
        return self.starts[-1] if self.starts else None

    @cached_property
    def current_runs(self) -> list[Run]:
        """The latest, and any other that the latest start wrote to."""
        began = self.latest.began if self.latest else math.inf
        return [run for run in self.runs if run.updated >= began or run is self.runs[-1]]

    @property
    def title(self) -> str:
        return self.runs[-1].project if self.runs else self.location.rpartition("/")[2]

    @cached_property
    def judged(self) -> list[Stretch]:
        return stretches.steady_stretches(self.latest) if self.latest else []

    @cached_property
    def shown(self) -> list[Stretch]:
        """Each process's time: after warm-up, or all of it where that is too short."""
        judged = {each.rank: each for each in self.judged}
        processes = self.latest.processes if self.latest else []
        return [judged.get(each.process) or stretches.whole(each) for each in processes]

    @cached_property
    def findings(self) -> list[Finding]:
        """The gravest first."""
        found = [*health.find_crash(self.latest, self.now)] if self.latest else []
        found += [each for run in self.current_runs for each in health.find_nans(run)][-1:]
        found += health.find_restarts(self.starts) if self.starts else []
        return [*found, *health.find_growth(self.judged), *find_slowness(self.judged)]

    @property
    def verdict(self) -> str:
        """What to say beside the findings, or in their place."""
        if self.latest is None:
            return "The folder has no timing, so speed and memory are not judged."
        if not self.judged:
            return (
                f"The latest start is too short to judge its speed and memory: that takes {stretches.LEAST_BATCHES} "
                f"batches and {stretches.LEAST_SECONDS:g} s after warm-up."
            )
        return "" if self.findings else "Nothing stands out."

    @property
    def split_title(self) -> str:
        if not self.judged:
            return "Where the time went, with set-up"
        return f"Where the time went, in {show_seconds(self.judged[0].seconds)} after warm-up"

    def state(self, start: Start) -> str:
        if start.failure() is not None:
            return "failed"
        if start.has_ended:
            return "ended"
        if start is not self.latest:
            return "killed"
        return "killed or hung" if start.silent(self.now) else "running"

    def facts(self) -> list[tuple[str, str]]:
        if (start := self.latest) is None:
            return [("Last logged", show_moment(self.runs[-1].updated))]
        first, state = start.first, self.state(start)
        if state == "running":
            state += f", as of {show_seconds(max(self.now - start.updated, 1))} ago"
        hosts = len({each.host for each in start.processes})
        where = f"{first.processes} on {first.device.partition(':')[0]}" + f", {hosts} machines" * (hosts > 1)
        facts = [
            ("State", state),
            ("Processes", where),
            ("Time", show_seconds(max(start.updated - start.began, 0))),
            ("Steps", f"{first.total('steps'):,.0f}"),
        ]
        if self.judged:
            unit = "steps" if self.judged[0].total("steps") else "batches"
            facts.append(("Speed", f"{self.judged[0].total(unit) / self.judged[0].seconds:,.2f} {unit}/s"))
        return [*facts, ("Peak memory", show_bytes(max(each.peak("memory") for each in start.processes)))]

    def split_table(self) -> list[list[str]]:
        """A row of titles, and one for each process."""
        peaks = {"memory": "memory"}
        if any(each.process.peak("device_memory") for each in self.shown):
            peaks["GPU memory"] = "device_memory"
        rows = [
            [
                str(each.rank),
                *(f"{each.share(phase):.0%}" for phase in PHASES),
                *(show_bytes(each.process.peak(column)) for column in peaks.values()),
            ]
            for each in self.shown
        ]
        return [["process", *PHASES, *peaks], *rows]

    def starts_table(self) -> list[list[str]]:
        """The latest start first."""
        rows = [["start", "began", "time", "processes", "steps", "saves", "outcome"]]
        for number, start in reversed(list(enumerate(self.starts, 1))):
            first, state = start.first, self.state(start)
            outcome = health.cause_of_end(start)[0] if state in ("failed", "killed") else state
            counts = (f"{count:,.0f}" for count in (first.processes, first.total("steps"), first.total("saves")))
            began, seconds = show_moment(start.began), show_seconds(max(start.updated - start.began, 0))
            rows.append([str(number), began, seconds, *counts, "resumed; " * bool(first.total("loads")) + outcome])
        return rows

    def values_table(self) -> list[list[str]]:
        """Of the latest run that has numbers."""
        rows = [["logged", "latest", "at step", "values"]]
        for run in [each for each in self.runs if each.pairs][-1:]:
            for name in run.pairs:
                steps, values = run.curve(name)
                rows.append([printable(name, 50), show_number(values[-1]), f"{steps[-1]:,.0f}", f"{len(values):,}"])
        return rows


def summarise(folder: Folder, now: float | None = None) -> Summary:
    notes: list[str] = []
    with failing_as(f"Cannot read {folder}"):
        starts = read_starts(folder, notes)
        now = time.time() if now is None else now  # before the logs, which may take long
        runs = read_runs(folder, notes)
        if not starts and not runs:
            raise PacelineError(_explain_nothing(folder, notes))
    if starts and (missing := _missing_ranks(starts[-1])):
        notes.insert(0, f"There is no timing of {name_processes(missing)}. Do all machines share this folder?")
    if len(notes) > _MOST_NOTES:
        notes[_MOST_NOTES:] = [f"And {counted(len(notes) - _MOST_NOTES, 'more file')}."]
    return Summary(str(folder), starts, runs, notes, now)


def _missing_ranks(start: Start) -> list[int]:
    return sorted(set(range(start.first.processes)) - {each.process for each in start.processes})


def _explain_nothing(folder: Folder, notes: list[str]) -> str:
    if notes:
        return "\n  ".join([f"Nothing in {folder} can be read.", *map(printable, notes[:_MOST_NOTES])])
    problem = "has no timing/ and no logs/*.jsonl" if folder.names() else "is not a folder, or is empty"
    return f"{folder} {problem}. Give the folder that the run had as its project_dir."
