"""Reading data that can only be taken in order: an `IterableDataset`, or a loader with its own `__iter__`."""

from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader, get_worker_info

from paceline.data.reading import Loaded, Reading, drawing_shared, loader_like
from paceline.data.shares import dealt_slice
from paceline.data.slicing import count_samples
from paceline.runtime.streams import RandomStreams, derive_seed
from paceline.tensors.fingerprint import fingerprint


def is_opaque(loader: DataLoader[Any]) -> bool:
    """Whether the loader iterates in a way of its own, which rebuilding it would lose."""
    return type(loader).__iter__ is not DataLoader.__iter__


class _Collator:
    """Collates this process's samples of a batch, here or in a loader worker."""

    def __init__(self, loader: DataLoader[Any], reading: Reading, streams: RandomStreams) -> None:
        self._collate, self._ready_made = loader.collate_fn, loader.batch_size is None
        self._reading, self._streams = reading, streams
        self._batches = 0

    def __call__(self, samples: Any) -> Loaded:
        reading = self._reading
        mark = fingerprint(samples) if reading.marked else None
        if self._ready_made:
            batch = self._collate(samples)
            return Loaded(batch, count_samples(batch), mark)
        if reading.whole or not reading.common:
            return Loaded(self._collate(samples), len(samples), mark)
        own = samples if reading.parts == 1 else samples[dealt_slice(len(samples), reading.parts, reading.rank)]
        return Loaded(self._collate_apart(own), len(samples), mark)

    def _collate_apart(self, samples: list[Any]) -> Any:
        """Collate on this process's own random stream, and leave the one that reads the data untouched."""
        worker = get_worker_info()
        if worker is None:
            with self._streams.own():
                return self._collate(samples)
        if self._batches == 0:
            self._streams = RandomStreams(self._reading.rank)
        self._batches += 1
        self._streams.enter_loop(derive_seed(worker.seed, self._batches))
        try:
            return self._collate(samples)
        finally:
            self._streams.leave_loop()


class StreamedReader:
    def __init__(self, loader: DataLoader[Any], reading: Reading, streams: RandomStreams) -> None:
        self._reading, self._streams = reading, streams
        self._is_opaque = is_opaque(loader)
        self._inner = loader
        if not self._is_opaque:
            self._inner = loader_like(
                loader,
                loader.dataset,
                None if reading.common else reading.rank,
                batch_size=loader.batch_size,
                drop_last=loader.drop_last,
                collate_fn=_Collator(loader, reading, streams),
            )

    def start(self, seed: int) -> Iterator[Loaded]:
        items: Iterator[Any] = iter(self._inner)
        if self._is_opaque:
            items = map(self._describe, items)
        return drawing_shared(items, self._streams) if self._reading.common else items

    def _describe(self, batch: Any) -> Loaded:
        return Loaded(batch, count_samples(batch), fingerprint(batch) if self._reading.marked else None)
