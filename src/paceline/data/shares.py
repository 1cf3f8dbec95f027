"""Who gets which samples of a batch, and how to put them back in order. Arithmetic only."""

from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple


class Share(NamedTuple):
    """How one global batch is divided. Each field has an entry for each process."""

    sizes: tuple[int, ...]
    """The real samples."""
    held: tuple[int, ...]
    """The samples that the process runs: its real ones, then any filler."""

    def is_filler(self, rank: int) -> bool:
        return self.sizes[rank] == 0 < self.held[rank]


class Span(NamedTuple):
    """A run of rows in one process's results."""

    rank: int
    start: int
    stop: int


def even_sizes(total: int, parts: int) -> tuple[int, ...]:
    size, larger = divmod(total, parts)
    return (size + 1,) * larger + (size,) * (parts - larger)


def even_slice(total: int, parts: int, rank: int) -> slice:
    size, larger = divmod(total, parts)
    start = rank * size + min(rank, larger)
    return slice(start, start + size + (rank < larger))


@lru_cache(maxsize=1024)
def deal(total: int, parts: int) -> Share:
    """Divide a batch evenly. A process that gets nothing runs one filler sample."""
    sizes = even_sizes(total, parts)
    return Share(sizes, tuple(size or min(total, 1) for size in sizes))


def one_each(sizes: Sequence[int], parts: int) -> Share:
    """A whole batch for each process. One that gets none runs the first as filler."""
    idle = parts - len(sizes)
    return Share(tuple(sizes) + (0,) * idle, tuple(sizes) + (sizes[0],) * idle)


def dealt_slice(total: int, parts: int, rank: int) -> slice:
    """The samples that `deal` has a process run. The filler is the batch's first sample."""
    return even_slice(total, parts, rank) if rank < total else slice(0, 1)


class Layout:
    """A run of batches, and where its samples lie once each process has joined its results."""

    def __init__(self, shares: Sequence[Share], tally: Counter[Share] | None = None) -> None:
        self.shares = shares
        tally = Counter(shares) if tally is None else tally
        ranks = range(len(shares[0].held))
        self.held = [sum(share.held[rank] * times for share, times in tally.items()) for rank in ranks]
        self.sizes = [sum(share.sizes[rank] * times for share, times in tally.items()) for rank in ranks]

    def rows_per_sample(self, rows: Sequence[int]) -> int | None:
        """How many rows each sample has, if one number explains every process's rows."""
        each = sum(rows) // max(sum(self.held), 1)
        return each if each and list(rows) == [held * each for held in self.held] else None

    def spans(self, rows_per_sample: int) -> list[Span]:
        """The real samples' rows, in the order of the data."""
        spans, starts = [], [0] * len(self.held)
        for share in self.shares:
            for rank, (size, held) in enumerate(zip(*share, strict=True)):
                if size:
                    spans.append(Span(rank, starts[rank], starts[rank] + size * rows_per_sample))
                starts[rank] += held * rows_per_sample
        return spans

    def one_per_batch(self) -> "Layout":
        """The layout of results such as losses, of which a process has one for each batch."""
        return Layout([Share(*(tuple(min(count, 1) for count in counts) for counts in share)) for share in self.shares])
