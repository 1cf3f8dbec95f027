"""Dealing whole batches to the processes in turn, with the last round filled from the first. Arithmetic only."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, cycle, islice
from typing import Any, NamedTuple

from paceline.data.shares import Share


class Round(NamedTuple):
    batches: Sequence[Any]
    """One for each process, or None for one that has run out."""
    share: Share


class Dealer(NamedTuple):
    processes: int
    size: int | None
    """That of a full batch, if batches have one."""
    splits: bool
    """Each batch is cut into a round. Otherwise a round is one batch for each process."""
    pads: bool
    drops: bool

    def length(self, batches: int, rank: int) -> int:
        if self.splits:
            return batches
        rounds, rest = divmod(batches, self.processes)
        return rounds + (not self.drops and rest > (0 if self.pads else rank))

    def rounds(self, batches: Iterable[Sequence[Any]]) -> Iterator[Round]:
        groups, first = self._groups(iter(batches)), None
        full = self.size and self.size // (self.processes if self.splits else 1)
        group = next(groups, None)
        while group is not None:
            first, sizes = first or group, tuple(map(len, group))
            is_whole = len(group) == self.processes
            if is_whole and (not full or min(sizes) >= full):
                yield Round(group, Share(sizes, sizes))
                group = next(groups, None)
                continue
            # Looking ahead only here leaves a sampler's draws where they were.
            following = next(groups, None)
            sizes += (0,) * (self.processes - len(group))
            if self.pads and following is None and not self.drops:
                filled = _filled(group, first, self.processes, full)
                yield Round(filled, Share(sizes, tuple(map(len, filled))))
            elif is_whole or not self.drops:
                yield Round([*group, *[None] * (self.processes - len(group))], Share(sizes, sizes))
            group = following

    def _groups(self, batches: Iterator[Sequence[Any]]) -> Iterator[list[list[Any]]]:
        if not self.splits:
            while group := list(map(list, islice(batches, self.processes))):
                yield group
            return
        assert self.size is not None
        each = self.size // self.processes
        for batch in map(list, batches):
            yield [batch[start : start + each] for start in range(0, len(batch), each)]


def _filled(group: list[list[Any]], first: list[list[Any]], processes: int, size: int | None) -> list[list[Any]]:
    if size is None:
        return list(islice(chain(group, cycle(first)), processes))
    spare = cycle(chain.from_iterable(first))
    batches = [*group, *[[]] * (processes - len(group))]
    return [[*batch, *islice(spare, max(size - len(batch), 0))] for batch in batches]
