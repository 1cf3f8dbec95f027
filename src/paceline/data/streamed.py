"""Reading data that can only be taken in order: an `IterableDataset`, or a loader with its own `__iter__`."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, IterDataPipe, get_worker_info

from paceline.data import bookmarks
from paceline.data.bookmarks import Bookmark
from paceline.data.reading import Loaded, Reading, Workers, loader_like, rounds, start, taken_once
from paceline.data.replay import Reads, Record, Replay
from paceline.data.shares import dealt_slice
from paceline.data.slicing import count_samples
from paceline.runtime import generators
from paceline.runtime.generators import SideStream, derive_seed, seed_generators
from paceline.tensors.fingerprint import fingerprint, fingerprint_or_none


def is_opaque(loader: DataLoader[Any]) -> bool:
    """Whether the loader iterates in a way of its own, which rebuilding it would lose."""
    return type(loader).__iter__ is not DataLoader.__iter__ or isinstance(loader.dataset, IterDataPipe)


class _Batches(IterableDataset[Loaded]):
    """Reads a stream and collates this process's samples of each batch, here or in a loader worker."""

    def __init__(self, loader: DataLoader[Any], reading: Reading, device: torch.device | None) -> None:
        opaque = is_opaque(loader)
        self._stream: Any = loader if opaque else loader.dataset
        self._collate = None if opaque else loader.collate_fn
        self._size = None if opaque else loader.batch_size
        self._drop_last, self._are_persistent = loader.drop_last, loader.persistent_workers
        self._reading, self._side = reading, SideStream(device)
        self._lanes = 1 if opaque else max(loader.num_workers, 1)
        self._number = self._seed = self._left_out = 0
        self._is_new, self._may_be_spent = loader.num_workers == 0, False
        self._bookmarks: dict[int, Bookmark] = {}

    def plan(self, record: Record) -> int:
        """Set up the next pass, and return how many batches its bookmarks let it leave out."""
        follows_load, self._is_new = self._is_new and record.number > 0, False
        self._may_be_spent |= follows_load and bookmarks.can_resume(self._stream)
        self._number, self._seed, self._bookmarks = record.number, record.seed, dict(record.bookmarks)
        self._left_out = min(record.bookmarks[n].batches if n in record.bookmarks else 0 for n in range(self._lanes))
        return self._left_out * self._lanes

    def __iter__(self) -> Iterator[Loaded]:
        info = get_worker_info()
        worker, seed = (0, self._seed) if info is None else (info.id, derive_seed(info.seed, self._number))
        if info is not None:
            self._side.device = None
            if self._are_persistent and self._number > 0:  # or a pass would depend on all before it
                seed_generators(seed)
        bookmark, left_out = self._bookmarks.get(worker), self._left_out
        self._number, self._bookmarks, self._left_out = self._number + 1, {}, 0  # no plan reaches a persistent worker
        may_be_spent, self._may_be_spent = self._may_be_spent, bookmark is not None and bookmark.is_done
        if bookmark is None:
            samples = iter(self._stream)
            if may_be_spent:
                samples = bookmarks.or_from_the_start(samples, self._stream)
            return self._batches(samples, worker, seed, 0)
        samples = bookmarks.reopen(self._stream, bookmark)
        generators.restore(bookmark.random, self._side.device)
        # Stand-ins keep the workers' turns as they were.
        stand_ins = itertools.repeat(Loaded(None, None), bookmark.batches - left_out)
        return itertools.chain(stand_ins, self._batches(samples, worker, seed, bookmark.batches))

    def _batches(self, samples: Iterator[Any], worker: int, seed: int, made: int) -> Iterator[Loaded]:
        due = 0 if bookmarks.can_resume(self._stream) else None
        samples = taken_once(samples)
        groups = samples if self._size is None else rounds(samples, self._size, self._drop_last)
        for count, group in enumerate(groups, made + 1):
            mark = fingerprint(group) if self._reading.marked else fingerprint_or_none(group) if count == 1 else None
            batch, size = self._collated(group, derive_seed(seed, count, self._reading.rank))
            bookmark = None
            if due is not None and count >= due:
                is_done = self._size is not None and len(group) < self._size
                bookmark = bookmarks.take(self._stream, worker, count, is_done, self._side.device)
                due = bookmark and bookmark.next_due
            yield Loaded(batch, size, mark, bookmark=bookmark)

    def _collated(self, samples: Any, seed: int) -> tuple[Any, int | None]:
        reading = self._reading
        if self._collate is None or self._size is None:
            batch = samples if self._collate is None else self._collate(samples)
            return batch, count_samples(batch)
        if reading.whole or not reading.common:
            return self._collate(samples), len(samples)
        own = samples if reading.parts == 1 else samples[dealt_slice(len(samples), reading.parts, reading.rank)]
        with self._side.seeded(seed):  # the stream that reads the data must stay equal on all processes
            return self._collate(own), len(samples)


class StreamedReader:
    def __init__(
        self, loader: DataLoader[Any], reading: Reading, workers: Workers, device: torch.device | None
    ) -> None:
        self._reading, self._batches = reading, _Batches(loader, reading, device)
        self._workers = workers
        rank = None if reading.common else reading.rank
        self._inner = self._batches if is_opaque(loader) else loader_like(loader, self._batches, rank, workers)

    def start(self, replay: Replay) -> Iterator[Loaded]:
        left_out = self._batches.plan(replay.record)
        items = taken_once(start(self._inner, self._workers))
        reads: Reads[Loaded] = Reads(items, replay, lambda item: item.mark, left_out)
        reads.catch_up()
        return self._without_notes(reads, replay)

    def _without_notes(self, items: Iterator[Loaded], replay: Replay) -> Iterator[Loaded]:
        for position, item in enumerate(items, replay.skipped + 1):
            if item.bookmark is not None:
                replay.bookmarks.append((position, item.bookmark))
            yield item._replace(mark=item.mark if self._reading.marked else None, bookmark=None)
