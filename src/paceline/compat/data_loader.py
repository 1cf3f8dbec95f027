"""Loaders, under Accelerate's names and signatures."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import BatchSampler, DataLoader

from paceline.compat.state import AcceleratorState, PartialState
from paceline.compat.utils.random import synchronize_rng_states
from paceline.config.errors import InvalidValueError
from paceline.data import inspection
from paceline.data.turns import dividing
from paceline.data.turns.loader import LoaderFromMain, LoaderInTurn, Skipping, arguments_of, remade
from paceline.data.turns.order import Order, SeedableRandomSampler
from paceline.data.turns.shards import BatchSamplerShard, IterableDatasetShard, require_divisible
from paceline.runtime.team import Team


class _Adapter(LoaderInTurn):
    def _begin(self, base: DataLoader[Any], device: Any, skipped: int, is_stateful: bool, epoch: int) -> None:
        super().__init__(base, _data_team(), PartialState()._loops, device, skipped, epoch)
        self.use_stateful_dataloader = self.resumes_itself = is_stateful

    @property
    def total_batch_size(self) -> Any:
        size = getattr(self.whole.batch_sampler, "batch_size", None)
        is_cut = getattr(self.batch_sampler, "split_batches", False) or getattr(self, "split_batches", False)
        return size and size * (1 if is_cut else getattr(self.batch_sampler, "num_processes", self._team.size))

    @property
    def total_dataset_length(self) -> int:
        return getattr(self.dataset, "total_length", None) or len(self.dataset)  # type: ignore[arg-type]

    def get_sampler(self) -> Any:
        return get_sampler(self)

    def set_sampler(self, sampler: Any) -> None:
        self.whole.batch_sampler.sampler = sampler  # type: ignore[union-attr]
        self._order = Order(self.whole, self.iteration)


class DataLoaderShard(_Adapter):
    """`kwargs` make the loader of this process's batches."""

    def __init__(
        self,
        dataset: Any,
        device: Any = None,
        rng_types: list[Any] | None = None,
        synchronized_generator: Any = None,
        skip_batches: int = 0,
        use_stateful_dataloader: bool = False,
        _drop_last: bool = False,
        _non_blocking: bool = False,
        torch_device_mesh: Any = None,
        iteration: int = 0,
        **kwargs: Any,
    ) -> None:
        self._begin(DataLoader(dataset, **kwargs), device, skip_batches, use_stateful_dataloader, iteration)
        self.rng_types, self.synchronized_generator = rng_types, synchronized_generator

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        generator = self.synchronized_generator
        kinds = [each for each in self.rng_types or () if each != "generator" or generator is not None]
        if kinds:
            synchronize_rng_states(kinds, generator)
        return super().__iter__()


class DataLoaderDispatcher(_Adapter, LoaderFromMain):
    """`kwargs` make the loader that the main process reads."""

    def __init__(
        self,
        dataset: Any,
        split_batches: bool = False,
        skip_batches: int = 0,
        use_stateful_dataloader: bool = False,
        _drop_last: bool = False,
        _non_blocking: bool = False,
        slice_fn: Callable[..., Any] | None = None,
        torch_device_mesh: Any = None,
        iteration: int = 0,
        **kwargs: Any,
    ) -> None:
        base = DataLoader(dataset, **kwargs)
        self._begin(base, PartialState().device, skip_batches, use_stateful_dataloader, iteration)
        self.split_batches, self.drops_last, size = split_batches, _drop_last, self._team.size
        if slice_fn:
            self.slicer = lambda batch, part, rank: slice_fn(batch, part, process_index=rank, num_processes=size)


class SkipBatchSampler(BatchSampler):
    def __init__(self, batch_sampler: Any, skip_batches: int = 0) -> None:
        self.batch_sampler, self.skip_batches = batch_sampler, skip_batches
        self.sampler = getattr(batch_sampler, "sampler", None)  # type: ignore[assignment]

    @property
    def total_length(self) -> int:
        return len(self.batch_sampler)

    def __len__(self) -> int:
        return max(self.total_length - self.skip_batches, 0)

    def __iter__(self) -> Iterator[list[int]]:
        return iter(Skipping(self.batch_sampler, self.skip_batches))


class SkipDataLoader(DataLoader[Any]):
    def __init__(
        self, dataset: Any, skip_batches: int = 0, use_stateful_dataloader: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(dataset, **kwargs)
        self.skip_batches = skip_batches

    def __len__(self) -> int:
        return max(super().__len__() - self.skip_batches, 0)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        return itertools.islice(super().__iter__(), self.skip_batches, None)


def get_sampler(dataloader: DataLoader[Any]) -> Any:
    return list(inspection.samplers(getattr(dataloader, "whole", dataloader)))[-1]


def prepare_data_loader(
    dataloader: DataLoader[Any],
    device: Any = None,
    num_processes: int | None = None,
    process_index: int | None = None,
    split_batches: bool = False,
    put_on_device: bool = False,
    rng_types: list[Any] | None = None,
    dispatch_batches: bool | None = None,
    even_batches: bool = True,
    slice_fn_for_dispatch: Callable[..., Any] | None = None,
    use_seedable_sampler: bool = False,
    data_seed: int | None = None,
    non_blocking: bool = False,
    use_stateful_dataloader: bool = False,
    torch_device_mesh: Any = None,
) -> DataLoader[Any]:
    team = _data_team()
    processes = team.size if num_processes is None else num_processes
    is_divided = dividing.is_divided(dataloader, processes)
    if dispatch_batches is None:
        dispatch_batches = put_on_device and dividing.is_stream(dataloader)
    if dispatch_batches and not put_on_device:
        raise InvalidValueError("dispatch_batches=True needs put_on_device=True.")
    divides = processes > 1 and not is_divided
    if split_batches and divides and (dataloader.batch_size or 1) > 1:
        require_divisible(dataloader.batch_size, processes)
    arguments = dividing.with_own_order(dataloader, use_seedable_sampler, data_seed, divides and not dispatch_batches)
    arguments["use_stateful_dataloader"] = use_stateful_dataloader
    if dispatch_batches and not is_divided:
        options: dict[str, Any] = {"split_batches": split_batches, "slice_fn": slice_fn_for_dispatch}
        return DataLoaderDispatcher(**arguments | options, _drop_last=dataloader.drop_last)
    if divides:
        rank = team.rank if process_index is None else process_index
        arguments = dividing.divide(arguments, processes, rank, split_batches, even_batches)
    return DataLoaderShard(**arguments, device=device if put_on_device else None, rng_types=rng_types)


def skip_first_batches(dataloader: DataLoader[Any], num_batches: int = 0) -> DataLoader[Any]:
    """After `load_state`, the batches that follow are those of the epoch that was interrupted."""
    if num_batches < 0:
        raise InvalidValueError(f"skip_first_batches cannot skip {num_batches} batches.")
    if isinstance(dataloader, LoaderInTurn):
        return dataloader.skipping(num_batches)
    if "batch_sampler" in (arguments := arguments_of(dataloader)):
        return remade(dataloader, batch_sampler=SkipBatchSampler(dataloader.batch_sampler, num_batches))
    return SkipDataLoader(**arguments, skip_batches=num_batches)


def _data_team() -> Team:
    layout = AcceleratorState._shared_state.get("_layout")
    return layout.data if layout else PartialState()._world
