"""The loader that the drop-in's `prepare` returns. Without a shuffle or dispatch, a process may read it alone."""

import copy
import itertools
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Self

import torch
from torch.utils.data import DataLoader, IterableDataset

from paceline.config import internals
from paceline.config.clock import clock
from paceline.data import inspection
from paceline.data.dealing import Dealt
from paceline.data.loops import Loop, Loops
from paceline.data.shares import Share
from paceline.data.turns import dispatching
from paceline.data.turns.order import Order, State
from paceline.data.turns.shards import BatchSamplerShard, IterableDatasetShard, WithShare
from paceline.runtime import generators
from paceline.runtime.team import Team
from paceline.tensors import nested

_SETTINGS = (
    *("num_workers", "collate_fn", "pin_memory", "timeout", "worker_init_fn", "multiprocessing_context"),
    *("generator", "prefetch_factor", "persistent_workers"),
)


def arguments_of(loader: DataLoader[Any]) -> dict[str, Any]:
    """What would make the loader again."""
    arguments = {"dataset": loader.dataset} | {name: getattr(loader, name) for name in _SETTINGS}
    if isinstance(loader.dataset, IterableDataset):
        return arguments | {"batch_size": loader.batch_size, "drop_last": loader.drop_last}
    if loader.batch_sampler is None:
        return arguments | {"batch_size": None, "sampler": loader.sampler}
    return arguments | {"batch_sampler": loader.batch_sampler}


def remade(loader: DataLoader[Any], **changes: Any) -> DataLoader[Any]:
    return DataLoader(**arguments_of(loader) | changes)


class LoaderInTurn(DataLoader[Any]):
    """Reads one batch ahead, to know the last. Every other attribute is that of `base_dataloader`."""

    def __init__(
        self, base: DataLoader[Any], team: Team, loops: Loops, device: Any, skip_batches: int = 0, epoch: int = 0
    ) -> None:
        """`base` yields this process's batches."""
        self.base_dataloader, self.device, self.skip_batches = base, device, skip_batches
        self.resumes_itself = False
        """Whether it goes on from a loaded state without being told to skip."""
        self._team, self._loops = team, loops
        self._loop: Loop | None = None
        self._order = Order(self.whole, epoch)
        self._reader = base
        if isinstance(base.dataset, IterableDatasetShard):
            self._reader = remade(base, collate_fn=WithShare(base.collate_fn, base.dataset))

    def __getattr__(self, name: str) -> Any:
        if name == "base_dataloader" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.base_dataloader, name)

    def __len__(self) -> int:
        return max(self._length() - self.skip_batches, 0)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        order, loops, is_complete = self._order, self._loops, False
        device = None if self.device is None or torch.device(self.device).type == "cpu" else torch.device(self.device)
        skipped = self.skip_batches or (order.loaded_position if self.resumes_itself else 0)
        loop = self._loop = loops.begin(self)
        try:
            with clock.data, order.starting(self._agreeing, skipped) as record:
                dealt = self._deal(skipped, record, loop)
                next(dealt)
            for batch, share, is_last in clock.loading(dealt, self.num_workers):
                batch = batch if device is None else nested.to_device(batch, device, self.pin_memory)
                loops.deliver(loop, share, batch, is_last)
                record["position"] += 1
                record["is_at_end"] = is_last
                yield batch
            is_complete = True
            order.complete()
        finally:
            loops.end(loop, is_complete)

    @property
    def whole(self) -> DataLoader[Any]:
        """The loader before it was divided."""
        arguments = arguments_of(self.base_dataloader)
        if isinstance(self.batch_sampler, BatchSamplerShard):
            arguments["batch_sampler"] = self.batch_sampler.batch_sampler
        if isinstance(self.dataset, IterableDatasetShard):
            arguments["dataset"] = self.dataset.dataset
        return DataLoader(**{name: arguments[name] for name in arguments.keys() - _SETTINGS}, generator=self.generator)

    @property
    def iteration(self) -> int:
        return self._order.epoch

    @iteration.setter
    def iteration(self, epoch: int) -> None:
        self._order.epoch = epoch

    @property
    def end_of_dataloader(self) -> bool:
        return self._loop is not None and self._loop.at_last_batch

    @property
    def remainder(self) -> int:
        return remainder_of(self._loop)

    def set_epoch(self, epoch: int) -> None:
        self._order.set_epoch(epoch)

    def state_dict(self) -> State:
        return copy.deepcopy(self._order.state())

    def load_state_dict(self, state_dict: State) -> None:
        """Also takes what torchdata's loader gave, of which only the position is known to fit."""
        self.resumes_itself = True
        if "now" not in state_dict:
            position = state_dict.get("_num_yielded", state_dict.get("_snapshot", {}).get("_snapshot_step", 0))
            state_dict = self._order.at(0 if state_dict.get("_iterator_finished") else position)
        self.restore(state_dict)

    def restore(self, state: State) -> None:
        self._order.load(state)

    def skipping(self, batches: int) -> Self:
        """A copy that leaves out the first batches. Its pass counts as one of this loader's."""
        other = copy.copy(self)
        other.skip_batches += batches
        return other

    @property
    def _agreeing(self) -> Team | None:
        """The processes that must have one order."""
        is_shard = isinstance(self.batch_sampler, BatchSamplerShard) and self.batch_sampler.num_processes > 1
        return self._team.whole if is_shard or self._team.size == 1 else None

    def _length(self) -> int:
        return len(self.base_dataloader)

    def _deal(self, skipped: int, record: State, loop: Loop) -> Iterator[Any]:
        """None once the first batch has been read, and then each as `Dealt`."""
        batches = self._read(skipped, record)
        ahead = list(itertools.islice(batches, 1))
        shares = self._shares(skipped)
        yield None
        unknown, draws = Share((1,) * self._team.size, (1,) * self._team.size), None
        while ahead:
            # What the batch that is read ahead draws must be drawn again after a checkpoint.
            record["ahead"] = None if draws is False else generators.snapshot(None)
            mark = generators.mark() if draws is None else None
            batch, ahead = ahead[0], list(itertools.islice(batches, 1))
            draws = generators.mark() != mark if draws is None else draws
            share = shares.popleft() if shares else unknown
            if self._reader is not self.base_dataloader:
                batch, share = batch
            yield Dealt(batch, share if len(share.sizes) == self._team.size else unknown, not ahead)
        for share in (each for each in shares if len(each.sizes) == self._team.size):
            self._loops.deliver(loop, share, None, is_last=True)  # a round that only other processes have a batch in

    def _read(self, skipped: int, record: State) -> Iterator[Any]:
        """The batches after the skipped ones. Those of a map-style dataset are not loaded."""
        on_arrival = partial(generators.restore, record["ahead"], None) if record["ahead"] else lambda: None
        if not skipped:
            return self._start(self._reader)
        for name in arguments_of(self._reader).keys() & {"sampler", "batch_sampler"}:
            sampler = Skipping(getattr(self._reader, name), skipped, on_arrival)
            return self._start(remade(self._reader, persistent_workers=False, **{name: sampler}))
        return itertools.islice(self._start(self._reader), skipped, None)

    def _start(self, reader: DataLoader[Any]) -> Iterator[Any]:
        """Persistent workers take their seed from the stream once in a run, however often it is resumed."""
        generator = reader.generator
        if self._order.has_workers:
            reader.generator = torch.Generator().manual_seed(generators.torch_mark())
        try:
            batches = iter(reader)
        finally:
            reader.generator = generator
        self._order.has_workers = self.persistent_workers
        return internals.unlabelled(batches) if type(reader) is DataLoader and not reader.num_workers else batches

    def _shares(self, skipped: int) -> deque[Share]:
        if isinstance(self.batch_sampler, BatchSamplerShard):
            shares = self.batch_sampler.shares
        else:
            shares = deque(inspection.shares_of_distributed_sampler(self.base_dataloader))
        for _ in range(min(skipped, len(shares))):
            shares.popleft()
        return shares


class LoaderFromMain(LoaderInTurn):
    """`base` yields all batches, and only the main process reads it."""

    split_batches = drops_last = False
    slicer: dispatching.Slicer | None = None

    @property
    def _agreeing(self) -> Team | None:
        return None

    def _length(self) -> int:
        whole, rest = divmod(len(self.base_dataloader), self._stride)
        return whole + bool(rest and not self.drops_last)

    @property
    def _stride(self) -> int:
        return 1 if self.split_batches else self._team.size

    def _deal(self, skipped: int, record: State, loop: Loop) -> Iterator[Any]:
        batches = self._start(self.base_dataloader) if self._team.rank == 0 else iter(())
        planned = dispatching.plan_rounds(batches, self._team.size, self.split_batches, self.drops_last, self.slicer)
        first = list(itertools.islice(planned, skipped, skipped + 1))
        yield None
        yield from dispatching.receive(self._team, itertools.chain(first, planned))


class Skipping:
    """A sampler without its first keys."""

    def __init__(self, sampler: Any, skipped: int, on_arrival: Callable[[], None] = lambda: None) -> None:
        self._sampler, self._skipped, self._on_arrival = sampler, skipped, on_arrival

    def __iter__(self) -> Iterator[Any]:
        for number, key in enumerate(itertools.islice(self._sampler, self._skipped, None)):
            if number == 0:
                self._on_arrival()
            yield key


def remainder_of(loop: Loop | None) -> int:
    """The real samples in a last round that is padded, or else -1."""
    share = loop.shares[-1] if loop and loop.shares else None
    return sum(share.sizes) if share and share.sizes != share.held else -1
