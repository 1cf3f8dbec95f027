"""Findings about where the time goes. Each needs a share that is large, that lasts, and that is worth a change."""

from collections.abc import Iterable, Iterator, Sequence
from statistics import median

from paceline.config.errors import name_processes
from paceline.report.finding import Finding
from paceline.report.stretches import Stretch
from paceline.report.wording import counted, show_seconds

_LOADER, _STRAGGLER, _CHECKPOINTS, _COMMUNICATION = 0.2, 0.25, 0.1, 0.3  # shares of the time
_LEAST_EACH_TURN = 0.002  # seconds. Less is what a worker's hand-over, or the system's scheduler, costs anyway.
_LEAST_SAVES = 3
_GOOD_CHECKPOINTS = 0.02
_WORK = ("compute", "optimizer")


def find_slowness(stretches: Sequence[Stretch]) -> Iterator[Finding]:
    for rule in (_slow_loaders, _stragglers, _frequent_checkpoints, _slow_communication) if stretches else ():
        if finding := rule(stretches):
            yield finding


def _takes(stretch: Stretch, phase: str, share: float) -> bool:
    """Overall, and half as much in two thirds of the stretch, so that a single pause is not enough."""
    return stretch.share(phase) >= share and median(part.share(phase) for part in stretch.parts(3)) >= share / 2


def _ranks(stretches: Iterable[Stretch]) -> tuple[int, ...]:
    return tuple(each.rank for each in stretches)


def _subject(stretches: Sequence[Stretch], one: str, many: str) -> str:
    if len(stretches) == stretches[0].process.processes:
        return f"Every process {one}" if len(stretches) > 1 else f"The process {one}"
    return f"{name_processes(_ranks(stretches)).capitalize()} {one if len(stretches) == 1 else many}"


def _percent(stretches: Iterable[Stretch], phase: str) -> str:
    shares = [round(100 * each.share(phase)) for each in stretches]
    return f"{median(shares):.0f}%" if max(shares) - min(shares) <= 5 else f"{min(shares)} to {max(shares)}%"


def _slow_loaders(stretches: Sequence[Stretch]) -> Finding | None:
    slow = [each for each in stretches if _takes(each, "data", _LOADER) and each.each_turn("data") >= _LEAST_EACH_TURN]
    if not slow:
        return None
    workers = slow[0].process.loader_workers
    advice = f"Raise num_workers{'' if workers is None else f', which is {workers}'}, or make samples cheaper to load."
    if workers:
        advice += " With short epochs, set persistent_workers=True."
    fact = f"{_subject(slow, 'waits', 'wait')} for data {_percent(slow, 'data')} of the time"
    each_batch = show_seconds(median(each.each_turn("data") for each in slow))
    return Finding("loader", f"{fact}, {each_batch} a batch.", advice, _ranks(slow))


def _stragglers(stretches: Sequence[Stretch]) -> Finding | None:
    least = min(each.share("waiting") for each in stretches)
    idle = [each for each in stretches if each.share("waiting") >= least + _STRAGGLER]
    if not idle:
        return None
    usual = sorted(idle, key=lambda each: each.share(*_WORK))[len(idle) // 2]
    slow = [each for each in stretches if each.share("waiting") < least + _STRAGGLER / 2 and _works_longer(each, usual)]
    if not slow:
        return None
    own, others = (
        show_seconds(seconds) for seconds in (median(each.each_turn(*_WORK) for each in slow), usual.each_turn(*_WORK))
    )
    fact = (
        f"{_subject(slow, 'holds', 'hold')} up the job, with {own} of compute a batch against {others}. "
        f"{_subject(idle, 'waits', 'wait')} {_percent(idle, 'waiting')} of the time."
    )
    return Finding("straggler", fact, _advice_for_stragglers(slow, idle), _ranks(slow))


def _works_longer(stretch: Stretch, usual: Stretch) -> bool:
    """In its own work: a process that is late for its loader or its checkpoints has that finding instead."""
    extra = stretch.share(*_WORK) - usual.share(*_WORK)
    by_part = [
        own.share(*_WORK) - other.share(*_WORK) for own, other in zip(stretch.parts(3), usual.parts(3), strict=True)
    ]
    is_large = extra >= _STRAGGLER and extra * stretch.seconds / stretch.turns >= _LEAST_EACH_TURN
    return is_large and median(by_part) >= _STRAGGLER / 2


def _advice_for_stragglers(slow: Sequence[Stretch], idle: Sequence[Stretch]) -> str:
    if slow[0].process.settings.get("pipeline", 1) not in (1, None):
        return "In a pipeline this is the longest stage: move split_points, to give it fewer blocks."
    hosts = {each.process.host for each in slow}
    if len(hosts) == 1 and hosts.isdisjoint(each.process.host for each in idle):
        return f"Look at the machine {hosts.pop()}: it may be slower, or busy with other programs."
    work = "work that only the main process does, such as logging or evaluation" if slow[0].rank == 0 else "extra work"
    return f"Look for {work}, for longer samples, and for another program on the same cores or GPU."


def _frequent_checkpoints(stretches: Sequence[Stretch]) -> Finding | None:
    savers = [each for each in stretches if each.total("saves") >= _LEAST_SAVES]
    # The others' pauses include waiting for the last to arrive.
    last = min(savers, key=lambda each: each.share("checkpoint"), default=None)
    if last is None or not _takes(last, "checkpoint", _CHECKPOINTS):
        return None
    saves, paused, steps = last.total("saves"), last.total("checkpoint"), last.total("steps")
    fact = (
        f"Checkpoints take {last.share('checkpoint'):.0%} of the time: one every "
        f"{show_seconds(last.seconds / saves)}, with a pause of {show_seconds(paused / saves)}."
    )
    apart = paused / saves * (1 / _GOOD_CHECKPOINTS - 1)
    steps_apart = max(float(f"{apart * steps / (last.seconds - paused or 1):.2g}"), 1)
    spacing = counted(steps_apart, "step") if steps else show_seconds(apart)
    advice = (
        f"Save less often: every {spacing} would cost {_GOOD_CHECKPOINTS:.0%}. "
        "save_state(blocking=False) shortens the pause."
    )
    return Finding("checkpoints", fact, advice)


def _slow_communication(stretches: Sequence[Stretch]) -> Finding | None:
    # In a collective the early processes also wait, so the lowest share is the transfer's own.
    last = min(stretches, key=lambda each: each.share("communication"))
    if not _takes(last, "communication", _COMMUNICATION) or last.each_turn("communication") < _LEAST_EACH_TURN:
        return None
    fact = (
        f"Communication takes {last.share('communication'):.0%} of the time, "
        f"{show_seconds(last.each_turn('communication'))} a batch."
    )
    advice = "Communicate less often, with a larger batch or gradient_accumulation_steps, and gather less."
    if len({each.process.host for each in stretches}) > 1:
        advice += " Between machines, try gradient_compression."
    return Finding("communication", fact, advice)
