"""Findings about what has gone wrong, or is about to: crashes, restarts, values that are not numbers, and leaks."""

import itertools
import re
from collections.abc import Iterator, Sequence

import numpy as np

from paceline.config.errors import name_processes, some_of
from paceline.config.kinds import show_bytes
from paceline.report.finding import Finding
from paceline.report.logs import Run
from paceline.report.stretches import Stretch
from paceline.report.timing import Process, Start, has_lost_peer
from paceline.report.wording import counted, printable, show_number, show_seconds

_LEAST_GROWTH, _LEAST_RELATIVE_GROWTH = 64 * 2**20, 0.1
_PARTS = 4
_MAY_OVERFLOW = re.compile("grad|norm", re.IGNORECASE)  # in fp16, whose scaler then skips the step


def _ranks(processes: Sequence[Process]) -> tuple[int, ...]:
    return tuple(each.process for each in processes)


def _when(process: Process) -> str:
    return (
        f"after {counted(process.total('steps'), 'step')} and {show_seconds(max(process.updated - process.began, 0))}"
    )


def cause_of_end(start: Start) -> tuple[str, tuple[int, ...]]:
    """Why a start that is over did not end well, and the processes at fault."""
    failed, unended = start.failure(), start.unended()
    if failed is not None and not (has_lost_peer(failed) and unended):
        return f"Process {failed.process} failed {_when(failed)}: {failed.error or 'no message'}", (failed.process,)
    who = "The job" if len(unended) == start.first.processes else name_processes(_ranks(unended)).capitalize()
    verb = "were" if who.startswith("Processes") else "was"
    return f"{who} {verb} killed, and last seen {_when(unended[0])}", _ranks(unended)


def find_crash(start: Start, now: float) -> Iterator[Finding]:
    if start.failure() is not None:
        cause, ranks = cause_of_end(start)
        advice = "The job's output has the traceback or the signal. load_state resumes from the latest checkpoint."
        yield Finding("crash", cause, advice, ranks)
    elif silent := start.silent(now):
        who = "the job" if len(silent) == start.first.processes else name_processes(_ranks(silent))
        latest = max(silent, key=lambda each: each.updated)
        fact = f"Nothing has come from {who} for {show_seconds(now - latest.updated)}. It stopped {_when(latest)}."
        advice = "It was killed, or it hangs. Look for a time limit, pre-emption or the system's out-of-memory killer."
        yield Finding("crash", fact, advice, _ranks(silent))


def find_restarts(starts: Sequence[Start]) -> Iterator[Finding]:
    """A new run in the same folder is no restart, and nor is going on from a start that ended in order."""
    broken = []
    for later, earlier in itertools.pairwise(reversed(starts)):
        if not later.first.restarts and (earlier.has_ended or not later.first.total("loads")):
            break
        broken.append(earlier)
    if count := max(len(broken), starts[-1].first.restarts):
        cause = next((cause_of_end(each)[0] for each in broken if not each.has_ended), None)
        fact = f"The job was restarted {'once' if count == 1 else f'{count} times'}."
        advice = "Each restart repeats the start-up, and the steps since the latest checkpoint."
        yield Finding("restarts", f"{fact} The latest cause: {cause}" if cause else fact, advice)


def find_nans(run: Run) -> Iterator[Finding]:
    """One finding for all names, since a NaN in one soon spreads to the others."""
    found = sorted(filter(None, (_first_nan(run, name) for name in run.pairs)), key=lambda each: each[:2])
    if found:
        others = [printable(name, 60) for *_, name, _ in found[1:]]
        advice = (
            "Look at the batch and the learning rate at that step. "
            "Clip gradients, lower the rate, or use bf16 in place of fp16."
        )
        yield Finding("nan", found[0][-1] + (f" Also affected: {some_of(others)}." if others else ""), advice)


def _first_nan(run: Run, name: str) -> tuple[bool, float, str, str] | None:
    """Whether it recovered, the step, the name, and a sentence."""
    steps, values = run.curve(name)
    if len(finite := np.flatnonzero(np.isfinite(values))) == len(values):
        return None
    shown = printable(name, 60)
    if not len(finite):  # "best so far" often begins as infinity
        return (False, steps[0], name, f"{shown} has never been a number.") if np.isnan(values).any() else None
    at, may_overflow = finite[-1] + 1, _MAY_OVERFLOW.search(name)
    if len(values) - at > (2 if may_overflow else 0):
        return False, steps[at], name, f"{shown} became {show_number(values[at])} at step {steps[at]:,.0f}."
    lapses = finite[0] + np.flatnonzero(np.isnan(values[finite[0] :]))
    if may_overflow or not len(lapses):
        return None
    step = steps[lapses[0]]
    return True, step, name, f"{shown} was NaN at {counted(len(lapses), 'step')}, first at {step:,.0f}, and recovered."


def find_growth(stretches: Sequence[Stretch]) -> Iterator[Finding]:
    for column, title in (("memory", "memory"), ("device_memory", "GPU memory")):
        if growing := [each for each in stretches if _grows(each, column)]:
            worst = max(growing, key=lambda each: np.ptp(each.columns[column]))
            peaks, ends = worst.columns[column], worst.columns["end"]
            ranks = tuple(each.rank for each in growing)
            fact = (
                f"The {title} of {name_processes(ranks)} grows steadily: from {show_bytes(peaks[0])} to "
                f"{show_bytes(peaks[-1])} in {show_seconds(ends[-1] - ends[0])}"
                + (f", on process {worst.rank}." if len(ranks) > 1 else ".")
            )
            advice = (
                "Unless a cache is filling, something is kept from each step. Keep loss.item() or detach(), "
                "and not the tensor with its graph."
            )
            yield Finding("memory", fact, advice, ranks)


def _grows(stretch: Stretch, column: str) -> bool:
    """In every quarter of the time, at half the mean pace or more. A jump, or a rise that levels off, does not."""
    peaks, ends = stretch.columns[column], stretch.columns["end"]
    growth = peaks[-1] - peaks[0]
    if len(stretch) <= _PARTS or growth < max(_LEAST_GROWTH, _LEAST_RELATIVE_GROWTH * peaks[0]):
        return False
    marks = np.interp(np.linspace(ends[0], ends[-1], _PARTS + 1), ends, peaks)
    return bool(np.diff(marks).min() >= growth / _PARTS / 2 and np.diff(peaks).max() <= growth / 2)
