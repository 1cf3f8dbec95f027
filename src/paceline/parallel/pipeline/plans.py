"""Where a pipeline is cut, and the order in which each process works. Arithmetic only."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple


class Action(NamedTuple):
    is_backward: bool
    stage: int
    """Stage `s` is on process `s % processes`."""
    piece: int
    """The micro-batch."""

    @property
    def previous(self) -> int:
        """The stage that the work comes from, if there is such a one."""
        return self.stage + (1 if self.is_backward else -1)

    @property
    def next(self) -> int:
        return self.stage + (-1 if self.is_backward else 1)


def first_blocks(sizes: Sequence[int], stages: int) -> list[int]:
    """The block that each stage after the first begins with, so that the stages are of about one size."""
    before = [0, *accumulate(sizes)]
    firsts = [0]
    for left in reversed(range(1, stages)):
        goal = before[firsts[-1]] + (before[-1] - before[firsts[-1]]) / (left + 1)
        firsts.append(min((abs(before[at] - goal), at) for at in range(firsts[-1] + 1, len(sizes) - left + 1))[1])
    return firsts[1:]


def actions(schedule: str, rank: int, processes: int, stages: int, pieces: int) -> list[Action]:
    """Some forwards, then a forward and a backward in turn, then the backwards that are left."""
    own = range(rank, stages, processes)
    # Micro-batches go through all of a process's stages in rounds. A short last round is planned as a whole one.
    rounds = [range(start, start + processes) for start in range(0, pieces, processes)]
    forwards = [Action(False, stage, piece) for each in rounds for stage in own for piece in each]
    backwards = [Action(True, stage, piece) for each in rounds for stage in reversed(own) for piece in each]
    later = processes - 1 - rank
    ahead = {"gpipe": len(forwards), "1f1b": later, "interleaved": 2 * later + (len(own) - 1) * processes}[schedule]
    steady = [action for pair in zip(forwards[ahead:], backwards, strict=False) for action in pair]
    return [each for each in (*forwards[:ahead], *steady, *backwards[len(steady) // 2 :]) if each.piece < pieces]
