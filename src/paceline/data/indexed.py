"""Reading a map-style dataset: the sampler runs on every process, and each loads only its own samples."""

import itertools
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, Dataset, get_worker_info

from paceline.data import inspection
from paceline.data.reading import Loaded, Reading, drawing_shared, flag_last, loader_like, rounds
from paceline.data.shares import dealt_slice
from paceline.data.slicing import count_samples
from paceline.runtime.streams import RandomStreams, derive_seed, seed_generators
from paceline.tensors.fingerprint import fingerprint


class _Task(NamedTuple):
    key: Any
    seed: tuple[int, int]
    mark: int | None
    is_last: bool


class _Fetcher(Dataset[Loaded]):
    """Loads and collates one task, here or in a loader worker."""

    def __init__(self, loader: DataLoader[Any], reading: Reading, streams: RandomStreams) -> None:
        self._dataset, self._collate = loader.dataset, loader.collate_fn
        self._ready_made = loader.batch_sampler is None
        self._reading, self._streams = reading, streams

    def __getitem__(self, task: _Task) -> Loaded:
        whole = self._reading.whole
        in_worker = get_worker_info() is not None
        if in_worker:  # by batch, so that draws do not depend on which worker loads it
            seed_generators(derive_seed(task.seed, None if whole else self._reading.rank))
        with self._streams.shared() if whole and not in_worker else nullcontext():
            return Loaded(*self._load(task.key), task.mark, task.is_last)

    def _load(self, key: Any) -> tuple[Any, int | None]:
        if self._ready_made:
            batch = self._collate(self._dataset[key])
            return batch, count_samples(batch)
        parts = self._reading.parts
        indices = key if parts == 1 else key[dealt_slice(len(key), parts, self._reading.rank)]
        load_many = getattr(self._dataset, "__getitems__", None)
        samples = load_many(indices) if load_many else [self._dataset[index] for index in indices]
        return self._collate(samples), len(key)


class IndexedReader:
    def __init__(self, loader: DataLoader[Any], reading: Reading, streams: RandomStreams, takers: int) -> None:
        """With `takers` above 1, whole batches are dealt to that many processes in turn."""
        self._tasks = _Tasks(loader, reading, streams, takers)
        self._inner = loader_like(
            loader,
            _Fetcher(loader, reading, streams),
            None if reading.whole else reading.rank,
            sampler=self._tasks,
            batch_size=None,
            collate_fn=_unchanged,
        )

    def start(self, seed: int) -> Iterator[Loaded]:
        self._tasks.seed = seed
        return iter(self._inner)


class _Tasks:
    """The inner loader's sampler. It draws at the same moments as the user's loader would."""

    def __init__(self, loader: DataLoader[Any], reading: Reading, streams: RandomStreams, takers: int) -> None:
        self._loader, self._reading, self._streams, self._takers = loader, reading, streams, takers
        self.seed = 0

    def __iter__(self) -> Iterator[_Task]:
        sampler = next(inspection.samplers(self._loader))
        return self._tasks(self._keys(iter(sampler), sampler), self.seed)

    def _keys(self, keys: Iterator[Any], sampler: Any) -> Iterator[tuple[Any, bool]]:
        shared = drawing_shared(keys, self._streams)
        plain = inspection.has_plain_samplers(self._loader)
        # torch's own samplers draw from the global stream only as they start.
        keys = itertools.chain(itertools.islice(shared, 1), keys) if plain else shared
        if self._loader.batch_sampler is not None and not plain:
            keys = map(list, keys)  # they may be lazy, or one list that the sampler fills again
        if (real := inspection.samples_before_padding(self._loader)) is not None:
            indices = itertools.islice(itertools.chain.from_iterable(keys), real)
            keys = rounds(indices, sampler.batch_size, drop_last=False)
        if self._takers > 1:
            return flag_last(rounds(keys, self._takers, self._loader.drop_last))
        if plain:  # reading ahead would draw from the loader's generator earlier than torch does
            length = len(sampler)
            return ((key, number == length) for number, key in enumerate(keys, 1))
        return flag_last(keys)

    def _tasks(self, keys: Iterator[tuple[Any, bool]], seed: int) -> Iterator[_Task]:
        rank = self._reading.rank
        for number, (key, is_last) in enumerate(keys):
            mark = fingerprint(key) if self._reading.marked else None
            if self._takers == 1:
                yield _Task(key, (seed, number), mark, is_last)
            elif rank < len(key):
                yield _Task(key[rank], (seed, number), mark, is_last)


def _unchanged(loaded: Any) -> Any:
    return loaded
