"""What the two readers, of indexed and of streamed data, have in common."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from torch.utils.data import DataLoader, get_worker_info

from paceline.config import internals
from paceline.runtime.streams import RandomStreams, derive_seed, seed_generators

T = TypeVar("T")


class Loaded(NamedTuple):
    batch: Any
    samples: int | None
    """How many samples the loader's batch has, if that can be told. `batch` may hold only a share of them."""
    mark: int | None = None
    """A fingerprint that is equal on all processes, where their agreement is not certain."""
    is_last: bool = False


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

    def __call__(self, worker: int) -> None:
        info = get_worker_info()
        assert info is not None
        internals.amend_worker_info(dataset=self.dataset)
        if self.rank is not None:
            seed = derive_seed(info.seed, self.rank)
            internals.amend_worker_info(seed=seed)
            seed_generators(seed)
        if self.users is not None:
            self.users(worker)


def loader_like(loader: DataLoader[Any], dataset: Any, rank: int | None, **options: Any) -> DataLoader[Any]:
    """A loader with the same workers as `loader`. Batches come in order, so that processes stay aligned."""
    return DataLoader(
        dataset,
        num_workers=loader.num_workers,
        pin_memory=loader.pin_memory,
        timeout=loader.timeout,
        worker_init_fn=WorkerStart(loader.dataset, loader.worker_init_fn, rank),
        multiprocessing_context=loader.multiprocessing_context,
        generator=loader.generator,
        prefetch_factor=loader.prefetch_factor,
        persistent_workers=loader.persistent_workers,
        **options,
    )


def drawing_shared(items: Iterator[T], streams: RandomStreams) -> Iterator[T]:
    """Advance `items` on the random stream that all processes share."""
    while True:
        with streams.shared():
            taken = list(itertools.islice(items, 1))
        if not taken:
            return
        yield taken[0]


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
