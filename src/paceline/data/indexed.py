"""Reading a map-style dataset: the sampler runs on every process, and each loads only its own samples."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

from paceline.data import inspection, rows
from paceline.data.orders import lean
from paceline.data.reading import Loaded, Reading, Workers, flag_last, loader_like, rounds, start, taken_once
from paceline.data.replay import Reads, Record, Replay
from paceline.data.shares import dealt_slice
from paceline.data.slicing import count_samples
from paceline.runtime.generators import SideStream, derive_seed, seed_generators
from paceline.tensors.fingerprint import fingerprint, fingerprint_or_none


class _Task(NamedTuple):
    key: Any
    seed: tuple[int, int]
    mark: int | None
    is_last: bool


class _Fetcher(Dataset[Loaded]):
    """Loads and collates one task, here or in a loader worker."""

    def __init__(self, loader: DataLoader[Any], reading: Reading, device: torch.device | None) -> None:
        self._dataset, self._collate = loader.dataset, loader.collate_fn
        self._ready_made = loader.batch_sampler is None
        self._reading, self._side = reading, SideStream(device)
        self._has_rows = loader.num_workers == 0 and rows.can_take(loader)

    def __getitem__(self, task: _Task) -> Loaded:
        if self._has_rows and (batch := rows.take(self._dataset, self._own(task.key))) is not None:
            return Loaded(batch, len(task.key), task.mark, task.is_last)
        # Seeded by batch, so that draws depend neither on which worker loads it nor on what was loaded before.
        seed = derive_seed(task.seed, None if self._reading.whole else self._reading.rank)
        if get_worker_info() is not None:
            seed_generators(seed)
            return Loaded(*self._load(task.key), task.mark, task.is_last)
        with self._side.seeded(seed):
            return Loaded(*self._load(task.key), task.mark, task.is_last)

    def _load(self, key: Any) -> tuple[Any, int | None]:
        if self._ready_made:
            batch = self._collate(self._dataset[key])
            return batch, count_samples(batch)
        indices, load_many = self._own(key), getattr(self._dataset, "__getitems__", None)
        samples = load_many(indices) if load_many else [self._dataset[index] for index in indices]
        return self._collate(samples), len(key)

    def _own(self, key: Any) -> Any:
        parts = self._reading.parts
        return key if parts == 1 else key[dealt_slice(len(key), parts, self._reading.rank)]


class IndexedReader:
    def __init__(
        self, loader: DataLoader[Any], reading: Reading, workers: Workers, device: torch.device | None, takers: int
    ) -> None:
        """With `takers` above 1, whole batches are dealt to that many processes in turn."""
        self._tasks = _Tasks(loader, reading, takers, is_lazy=workers.generator is not None)
        self._workers = workers
        rank = None if reading.whole else reading.rank
        self._inner = loader_like(loader, _Fetcher(loader, reading, device), rank, workers, self._tasks)

    def start(self, replay: Replay) -> Iterator[Loaded]:
        self._tasks.replay = replay
        items = start(self._inner, self._workers)
        self._tasks.reads.catch_up()
        return items


class _Tasks:
    """The inner loader's sampler. It draws at the same moments as the user's loader would."""

    replay: Replay
    reads: Reads[Any]

    def __init__(self, loader: DataLoader[Any], reading: Reading, takers: int, is_lazy: bool) -> None:
        self._loader, self._reading, self._takers, self._is_lazy = loader, reading, takers, is_lazy

    def __iter__(self) -> Iterator[_Task]:
        loader, sampler = self._loader, next(inspection.samplers(self._loader))
        # torch starts a sampler twice along with new workers, which those before the checkpoint were not.
        keys: Iterator[Any] = itertools.chain(lean(sampler)) if self._is_lazy else taken_once(iter(lean(sampler)))
        plain = inspection.has_plain_samplers(loader)
        if loader.batch_sampler is not None and not plain:
            keys = map(list, keys)  # they may be lazy, or one list that the sampler fills again
        self.reads = Reads(keys, self.replay, fingerprint_or_none, draws_once=inspection.draws_once(loader))
        return self._tasks(self._flagged(self.reads, sampler, plain), self.replay.record, self.replay.skipped)

    def _flagged(self, keys: Iterator[Any], sampler: Any, plain: bool) -> Iterator[tuple[Any, bool]]:
        skipped = self.replay.skipped
        if (real := inspection.samples_before_padding(self._loader)) is not None:
            indices = itertools.islice(itertools.chain.from_iterable(keys), max(real - skipped * sampler.batch_size, 0))
            keys = rounds(indices, sampler.batch_size, drop_last=False)
        if self._takers > 1:
            return flag_last(rounds(keys, self._takers, self._loader.drop_last))
        if plain:  # reading ahead would draw from the loader's generator earlier than torch does
            length = len(sampler)
            return ((key, number == length) for number, key in enumerate(keys, skipped + 1))
        return flag_last(keys)

    def _tasks(self, keys: Iterator[tuple[Any, bool]], record: Record, skipped: int) -> Iterator[_Task]:
        rank = self._reading.rank
        for number, (key, is_last) in zip(itertools.count(skipped, self._takers), keys):
            mark = fingerprint(key) if self._reading.marked else None
            if self._takers == 1:
                yield _Task(key, (record.seed, number), mark, is_last)
            elif rank < len(key):
                yield _Task(key[rank], (record.seed, number), mark, is_last)
