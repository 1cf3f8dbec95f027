"""The main process reads the batches, and deals them out."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from paceline.config.errors import PacelineError
from paceline.data.dealing import Dealt
from paceline.data.merging import ByRank, merge
from paceline.data.reading import flag_last, rounds
from paceline.data.shares import Share, deal, dealt_slice, one_each
from paceline.data.slicing import count_samples, cut
from paceline.data.turns.padding import Round
from paceline.runtime.parcels import exchange_values
from paceline.runtime.team import Team
from paceline.tensors import nested

Slicer = Callable[[Any, slice, int], Any]
"""Takes a batch, the samples to keep, and the process that they are for."""


def plan_rounds(
    batches: Iterator[Any], processes: int, splits: bool, drops: bool, slicer: Slicer | None
) -> Iterator[tuple[Round, bool]]:
    """Each round, and whether it is the last."""
    slicer, spare = slicer or _cut, None
    for group, is_last in flag_last(rounds(batches, 1 if splits else processes, drops)):
        sizes = tuple(count_samples(batch) or 1 for batch in group)
        if spare is None:  # copied, since the script may change its batch in place
            spare = nested.map_tensors(lambda tensor: tensor.clone(), group[0])
        is_even = len(group) == processes and (len(set(sizes)) == 1 or not is_last)
        evened = _evened(group, spare, processes, slicer) if is_last and not is_even else None
        if evened is None and splits and processes > 1:
            parts = [slicer(group[0], dealt_slice(sizes[0], processes, rank), rank) for rank in range(processes)]
            evened = Round(parts, deal(sizes[0], processes))
        yield evened or Round(group + group[:1] * (processes - len(group)), one_each(sizes, processes)), is_last


def receive(team: Team, planned: Iterator[tuple[Round, bool]]) -> Iterator[Dealt]:
    """`planned` is empty on all but the main process."""
    while item := exchange_values(team, "the next batch of a prepared loader", lambda: next(planned, None))[0]:
        (batches, share), is_last = item
        yield Dealt(batches[team.rank], share, is_last)


def _evened(group: list[Any], spare: Any, processes: int, slicer: Slicer) -> Round | None:
    """Equal parts of the last batches, filled from the first. None if those cannot be joined."""
    counts: Any = list(map(count_samples, (*group, spare)))
    with suppress(PacelineError):
        if None not in counts:
            total = sum(counts[:-1])
            each, repeats = -(-total // processes), -(-(-total % processes) // counts[-1])
            parts, rows = group + [spare] * repeats, counts[:-1] + counts[-1:] * repeats
            joined = merge(parts, 0, ByRank([True] * len(parts), rows))
            sizes = tuple(min(max(total - rank * each, 0), each) for rank in range(processes))
            batches = [slicer(joined, slice(rank * each, (rank + 1) * each), rank) for rank in range(processes)]
            return Round(batches, Share(sizes, (each,) * processes))
    return None


def _cut(batch: Any, part: slice, _: int) -> Any:
    return cut(batch, count_samples(batch), part, advice="Give prepare_data_loader a slice_fn_for_dispatch.")
