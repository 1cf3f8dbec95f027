"""From what this process has read to its share of each global batch, in step with the other processes."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from paceline.config.errors import require_same
from paceline.data.reading import Loaded, rounds
from paceline.data.shares import Share, deal, dealt_slice, one_each
from paceline.data.slicing import cut
from paceline.runtime.parcels import exchange_values
from paceline.runtime.team import Team

_NEXT_BATCH = "the next batch of a prepared loader"
_SAME_DATA = (
    "Every process must read the same data in the same order, so seed any generator that the sampler or the stream "
    "makes for itself. If the data is already split by process, use prepare_data_loader(loader, split=False). "
    "If it can be read only once, use dispatch_batches=True."
)


class Dealt(NamedTuple):
    batch: Any
    share: Share
    is_last: bool


def from_main(team: Team, items: Iterator[Loaded]) -> Iterator[Loaded]:
    """The main process's items, on every process."""
    while True:
        item = exchange_values(team, _NEXT_BATCH, lambda: next(items, None))[0]
        team.share_randomness(_NEXT_BATCH)  # only the main process has drawn
        if item is None:
            return
        yield item


def checked(team: Team, items: Iterator[Loaded]) -> Iterator[Loaded]:
    """The items, each compared with what the other processes read."""
    number = 0
    while True:
        item, number = next(items, None), number + 1
        seen = "no more data" if item is None else f"{item.samples} samples with fingerprint {item.mark:x}"
        require_same(f"batch {number} of a loader", team.exchange(_NEXT_BATCH, seen), _SAME_DATA)
        if item is None:
            return
        yield item


def in_turn(team: Team, items: Iterator[Loaded], drop_last: bool) -> Iterator[Dealt]:
    """Deal whole batches, which all processes have, one to each."""
    for group in rounds(items, team.size, drop_last):
        share = one_each([_size(item) for item in group], team.size)
        yield Dealt(group[team.rank if team.rank < len(group) else 0].batch, share, group[-1].is_last)


def divided(team: Team, items: Iterator[Loaded], needs_cut: bool) -> Iterator[Dealt]:
    """Each item is a global batch: either this process's share of it already, or the whole."""
    for item in items:
        batch, samples = item.batch, _size(item)
        if needs_cut and team.size > 1:
            batch = cut(batch, item.samples, dealt_slice(samples, team.size, team.rank))
        yield Dealt(batch, deal(samples, team.size), item.is_last)


def side_by_side(team: Team, items: Iterator[Loaded]) -> Iterator[Dealt]:
    """Each process has batches of its own. One that runs out first gets filler until all have."""
    while True:
        item = next(items, None)
        reports = team.exchange(_NEXT_BATCH, item and item._replace(batch=None))
        live = {rank: report for rank, report in enumerate(reports) if report is not None}
        if not live:
            return
        require_same("the order of a loader", {rank: report.mark for rank, report in live.items()}, _SAME_DATA)
        batch, lender = item and item.batch, min(live)
        if len(live) < team.size:
            lent = _lend(team, batch, lender)
            batch = lent if item is None else batch
        sizes = tuple(_size(live[rank]) if rank in live else 0 for rank in range(team.size))
        share = Share(sizes, tuple(size if rank in live else sizes[lender] for rank, size in enumerate(sizes)))
        yield Dealt(batch, share, all(report.is_last for report in live.values()))


def _lend(team: Team, batch: Any, lender: int) -> Any:
    return exchange_values(team, "lending filler", lambda: batch if team.rank == lender else None)[lender]


def _size(item: Loaded) -> int:
    return 1 if item.samples is None else item.samples
