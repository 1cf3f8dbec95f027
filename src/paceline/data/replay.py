"""Recording a pass over a loader as it is read, so that another run can read its way back to the same place.

A *read* takes one batch's indices from a sampler, or one batch from a stream. Read 0 makes the iterator. Reads
draw from the shared random stream, as in plain PyTorch. If something else drew from it in between, its state is
recorded. After a few such records the pass moves to a side stream, so that the record stays small.
"""

import itertools
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import torch

from paceline.config.sites import warn
from paceline.data.attributes import Changes
from paceline.data.bookmarks import Bookmark
from paceline.runtime import generators, stateful
from paceline.runtime.generators import SideStream, derive_seed, seed_generators
from paceline.runtime.streams import RandomStreams

T = TypeVar("T")

_MOST_SNAPSHOTS = 4


@dataclass
class Record:
    """One pass. The fields are part of the checkpoint format."""

    number: int
    """How many passes over the loader were begun before it."""
    seed: int
    attributes: Changes
    workers_seed: Any
    """The generator state that seeded persistent workers, if they were running already."""
    position: int = 0
    """How many of the loader's batches the script has had."""
    reads: int = 0
    first_mark: int | None = None
    snapshots: dict[int, Any] = field(default_factory=dict)
    left_as: int | None = None
    """The mark of the shared stream after the latest read."""
    detached_at: int | None = None
    bookmarks: dict[int, Bookmark] = field(default_factory=dict)
    is_trained: bool = False
    began_with_gradients: bool = field(default_factory=torch.is_grad_enabled)


class Replay:
    def __init__(self, record: Record, streams: RandomStreams, own: list[torch.Generator], rank: int | None) -> None:
        """`own` are the loader's generators. With a `rank`, each process's reads draw differently."""
        self.record = record
        self.skipped, self.recorded = record.position, max(record.reads, record.position)
        self.bookmarks: deque[tuple[int, Bookmark]] = deque()
        """Those that may lie ahead of the script, with their positions."""
        self._streams, self._own, self._rank = streams, own, rank
        self._side = SideStream(streams.device)
        self._is_inside = self._is_repeating = False

    @contextmanager
    def starting(self) -> Iterator[None]:
        """Around making the iterator and catching up. For a resumed pass it leaves the shared stream alone."""
        self._is_repeating = bool(self.record.snapshots)
        with self._side.active() if self._is_repeating else ExitStack(), self.reading(0):
            yield
        self._is_repeating = False

    @contextmanager
    def reading(self, number: int) -> Iterator[None]:
        if self._is_repeating or self._is_inside:
            if self._is_repeating:
                self._repeat(number)
            generators.forget_spare_normal()
            yield
            return
        record = self.record
        with ExitStack() as stack:
            if record.detached_at is None:
                stack.enter_context(self._streams.shared())
                self._note_other_draws(number)
            if record.detached_at is not None:
                stack.enter_context(self._side.active())
                self._seed_if_detaching(number)
            generators.forget_spare_normal()
            self._is_inside = True
            stack.callback(setattr, self, "_is_inside", False)
            yield
            if record.detached_at is None:
                record.left_as = self._mark()

    def _note_other_draws(self, number: int) -> None:
        record = self.record
        if number > 0 and self._rank is not None:
            record.detached_at = number
        elif self._mark() != record.left_as:
            if len(record.snapshots) == _MOST_SNAPSHOTS:
                record.detached_at = number
            else:
                shared = generators.snapshot(self._side.device)
                record.snapshots[number] = [shared, *map(stateful.state_of, self._own)]

    def _repeat(self, number: int) -> None:
        if number in self.record.snapshots:
            shared, *own = self.record.snapshots[number]
            generators.restore(shared, self._side.device)
            for generator, state in zip(self._own, own, strict=False):
                stateful.load_into(generator, state)
        self._seed_if_detaching(number)

    def _seed_if_detaching(self, number: int) -> None:
        if number == self.record.detached_at:
            seed_generators(derive_seed(self.record.seed, "reads", self._rank), self._side.device)

    def _mark(self) -> int:
        return derive_seed(generators.mark(), *(generators.torch_mark(each) for each in self._own))


class Reads(Generic[T]):
    """The items that the script has not had yet."""

    def __init__(
        self,
        items: Iterator[T],
        replay: Replay,
        mark_of: Callable[[T], int | None],
        first: int = 0,
        draws_once: bool = False,
    ) -> None:
        """`items` begins after `first` batches. If it `draws_once`, only its first read is watched."""
        self._items, self._replay, self._mark_of = items, replay, mark_of
        self._count, self._draws_once = first, draws_once
        self._ahead: deque[T] = deque()
        self._is_done = False

    def __iter__(self) -> Iterator[T]:
        return self

    def __next__(self) -> T:
        self.catch_up()
        for item in [self._ahead.popleft()] if self._ahead else self._read():
            return item
        raise StopIteration

    def catch_up(self) -> None:
        """Repeat every read that was made before the checkpoint, also those ahead of the script."""
        while self._count < self._replay.recorded and not self._is_done:
            taken = self._read()
            if self._count > self._replay.skipped:
                self._ahead += taken

    def _read(self) -> list[T]:
        if self._is_done:
            return []
        self._count += 1
        record = self._replay.record
        if self._draws_once and self._count > 1:
            taken = list(itertools.islice(self._items, 1))
        else:
            with self._replay.reading(self._count):
                taken = list(itertools.islice(self._items, 1))
        record.reads, self._is_done = max(record.reads, self._count), not taken
        if taken and self._count == 1 and (mark := self._mark_of(taken[0])) is not None:
            if record.first_mark not in (None, mark):
                warn(
                    "A resumed loader does not begin its epoch as it did before the checkpoint, so samples may be "
                    "repeated or missed in this epoch. Its data has changed, or its order comes from a generator "
                    "that is made without a seed."
                )
            record.first_mark = mark
        return taken
