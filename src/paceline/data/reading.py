"""What the two readers, of indexed and of streamed data, have in common."""

import itertools
import multiprocessing
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from paceline.config import internals
from paceline.runtime import children
from paceline.runtime.generators import derive_seed, seed_generators
from paceline.runtime.stopping import Shield

T = TypeVar("T")


class Loaded(NamedTuple):
    batch: Any
    samples: int | None
    """How many samples the loader's batch has, if that can be told. `batch` may hold only a share of them."""
    mark: int | None = None
    """A fingerprint that is equal on all processes, where their agreement is not certain."""
    is_last: bool = False
    bookmark: Any = None
    """Where a stream stood after this batch."""


@dataclass(frozen=True)
class Reading:
    """What this process is to read."""

    rank: int
    parts: int
    """Among how many processes to divide each batch's samples before collating. 1 collates them all."""
    common: bool
    """Whether all processes read the same batches."""
    whole: bool
    """Whether batches are cut after collating, so that loading them must draw the same random numbers."""
    marked: bool


@dataclass
class WorkerStart:
    """A `worker_init_fn` that runs the user's own, after showing it the user's dataset and the right seed."""

    dataset: Any
    users: Callable[[int], None] | None
    rank: int | None
    """Mixed into the seed, where the workers of different processes are to draw differently."""
    shield: Shield

    def __call__(self, worker: int) -> None:
        info = get_worker_info()
        assert info is not None
        self.shield.protect_worker()
        children.end_with_parent()
        internals.amend_worker_info(dataset=self.dataset)
        if self.rank is not None:
            seed = derive_seed(info.seed, self.rank)
            internals.amend_worker_info(seed=seed)
            seed_generators(seed)
        if self.users is not None:
            self.users(worker)


@dataclass(frozen=True)
class Workers:
    """What the workers of an inner loader get, besides the settings of the user's loader."""

    shield: Shield
    generator: torch.Generator | None
    """Seeds persistent workers as they were seeded before a checkpoint, without a draw from anything else."""


def loader_like(
    loader: DataLoader[Any], dataset: Any, rank: int | None, workers: Workers, sampler: Any = None
) -> DataLoader[Any]:
    """A loader of ready-made items, with `loader`'s workers. They come in order, so that processes stay aligned."""
    return DataLoader(
        dataset,
        batch_size=None,
        sampler=sampler,
        collate_fn=_unchanged,
        num_workers=loader.num_workers,
        pin_memory=loader.pin_memory,
        timeout=loader.timeout,
        worker_init_fn=WorkerStart(loader.dataset, loader.worker_init_fn, rank, workers.shield),
        multiprocessing_context=loader.multiprocessing_context,
        generator=workers.generator or loader.generator,
        prefetch_factor=loader.prefetch_factor,
        persistent_workers=loader.persistent_workers,
    )


def start(inner: Iterable[Loaded], workers: Workers) -> Iterator[Loaded]:
    if not isinstance(inner, DataLoader) or (inner.num_workers == 0 and inner.pin_memory):
        return iter(inner)
    if inner.num_workers == 0:
        return _read_here(inner)
    with workers.shield.starting_workers(inner.multiprocessing_context or multiprocessing):
        return iter(inner)


def _read_here(inner: DataLoader[Any]) -> Iterator[Loaded]:
    """Without torch's iterator, whose label for the profiler costs more than a small batch."""
    dataset = inner.dataset
    tasks = None if isinstance(dataset, IterableDataset) else iter(inner.sampler)
    torch.empty((), dtype=torch.int64).random_(generator=inner.generator)  # it draws a seed, also for no workers
    return iter(dataset) if tasks is None else map(dataset.__getitem__, tasks)


def _unchanged(loaded: Any) -> Any:
    return loaded


def flag_last(items: Iterable[T]) -> Iterator[tuple[T, bool]]:
    """Each item, and whether it is the last. Reads one ahead."""
    iterator = iter(items)
    waiting = list(itertools.islice(iterator, 1))
    while waiting:
        item, waiting = waiting[0], list(itertools.islice(iterator, 1))
        yield item, not waiting


def rounds(items: Iterator[T], size: int, drop_last: bool) -> Iterator[list[T]]:
    """Groups of `size` items: one for each process."""
    while (group := list(itertools.islice(items, size))) and (len(group) == size or not drop_last):
        yield group


def taken_once(iterator: Iterator[T]) -> Iterator[T]:
    """Guards an iterator that starts over when `iter` is called on it, or when it is asked again after its end."""
    while True:
        try:
            item = next(iterator)
        except StopIteration:
            return
        yield item
