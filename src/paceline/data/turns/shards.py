"""One process's part of a batch sampler or of a stream. Their settings are read anew for each pass."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch.utils.data import BatchSampler, IterableDataset, get_worker_info

from paceline.config.errors import InvalidValueError
from paceline.data.orders import lean
from paceline.data.reading import rounds, taken_once
from paceline.data.shares import Share
from paceline.data.turns.padding import Dealer


class BatchSamplerShard(BatchSampler):
    def __init__(
        self,
        batch_sampler: Any,
        num_processes: int = 1,
        process_index: int = 0,
        split_batches: bool = False,
        even_batches: bool = True,
    ) -> None:
        self.batch_sampler, self.num_processes, self.process_index = batch_sampler, num_processes, process_index
        self.split_batches, self.even_batches = split_batches, even_batches
        self.batch_size: Any = getattr(batch_sampler, "batch_size", None)
        self.drop_last = getattr(batch_sampler, "drop_last", False)
        self.shares: deque[Share] = deque()
        """Those of the latest pass that the loader has not taken yet."""
        if split_batches:
            require_divisible(self.batch_size, num_processes)

    @property
    def total_length(self) -> int:
        return len(self.batch_sampler)

    def __len__(self) -> int:
        return self._dealer().length(self.total_length, self.process_index)

    def __iter__(self) -> Iterator[list[int]]:
        shares = self.shares = deque()
        for batches, share in self._dealer().rounds(lean(self.batch_sampler)):
            shares.append(share)
            if batches[self.process_index] is not None:
                yield batches[self.process_index]

    def _dealer(self) -> Dealer:
        return Dealer(self.num_processes, self.batch_size, self.split_batches, self.even_batches, self.drop_last)


class IterableDatasetShard(IterableDataset[Any]):
    def __init__(
        self,
        dataset: Iterable[Any],
        batch_size: int = 1,
        drop_last: bool = False,
        num_processes: int = 1,
        process_index: int = 0,
        split_batches: bool = False,
    ) -> None:
        self.dataset: Any = dataset
        self.batch_size, self.drop_last, self.split_batches = batch_size, drop_last, split_batches
        self.num_processes, self.process_index = num_processes, process_index
        self.share: Share | None = None
        """That of the sample that was last given."""
        if split_batches:
            require_divisible(batch_size, num_processes)

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(epoch)

    def __len__(self) -> int:
        each = self.batch_size // (self.num_processes if self.split_batches else 1)
        whole, rest = divmod(len(self.dataset), each * self.num_processes)
        return (whole + bool(rest and not self.drop_last)) * each

    def __iter__(self) -> Iterator[Any]:
        dealer = Dealer(self.num_processes, self.batch_size, self.split_batches, True, self.drop_last)
        batches = rounds(taken_once(iter(self.dataset)), self.batch_size, self.drop_last)
        for dealt, self.share in dealer.rounds(batches):
            yield from dealt[self.process_index]


class WithShare:
    """A collator that sends a stream's share along with the batch, also from a loader worker."""

    def __init__(self, collate: Callable[[Any], Any], shard: IterableDatasetShard) -> None:
        self._collate, self._shard = collate, shard

    def __call__(self, samples: Any) -> tuple[Any, Share | None]:
        return self._collate(samples), getattr(get_worker_info(), "dataset", self._shard).share


def require_divisible(batch_size: int | None, processes: int) -> None:
    if batch_size is None or batch_size % processes:
        raise InvalidValueError(f"split_batches needs a batch size that {processes} divides, but it is {batch_size}.")
