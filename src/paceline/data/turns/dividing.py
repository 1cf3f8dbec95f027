"""Choosing how a script's loader is divided, and making the loader that each process then reads."""

import copy
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, RandomSampler

from paceline.data import inspection
from paceline.data.turns.loader import arguments_of
from paceline.data.turns.order import SeedableRandomSampler
from paceline.data.turns.shards import BatchSamplerShard, IterableDatasetShard, require_divisible


def is_stream(loader: DataLoader[Any]) -> bool:
    return isinstance(loader.dataset, IterableDataset)


def is_divided(loader: DataLoader[Any], processes: int) -> bool:
    """Whether the script has given each process data of its own."""
    dataset = loader.dataset
    is_shard = isinstance(loader.batch_sampler, BatchSamplerShard) or isinstance(dataset, IterableDatasetShard)
    is_split_stream = getattr(getattr(dataset, "_distributed", None), "world_size", 1) > 1  # by split_dataset_by_node
    return is_shard or is_split_stream or inspection.is_split_by_rank(loader, processes)


def with_own_order(loader: DataLoader[Any], is_seedable: bool, seed: int | None, is_shared: bool) -> dict[str, Any]:
    """The loader's arguments. An order that `is_shared` among processes gets a generator, which they keep equal."""
    arguments, batches = arguments_of(loader), loader.batch_sampler
    sampler: Any = loader.sampler if batches is None else getattr(batches, "sampler", None)
    if is_seedable and type(sampler) is RandomSampler:
        sampler = SeedableRandomSampler(
            sampler.data_source, sampler.replacement, sampler.num_samples, sampler.generator, data_seed=seed
        )
        if batches is None:
            return arguments | {"sampler": sampler}
        arguments["batch_sampler"] = batches = copy.copy(batches)
        batches.sampler = sampler  # type: ignore[attr-defined]
    elif is_shared and not is_seedable and getattr(sampler, "generator", ...) is None:
        sampler.generator = torch.Generator().manual_seed(int(torch.empty((), dtype=torch.int64).random_()))
    return arguments


def divide(arguments: dict[str, Any], processes: int, rank: int, splits: bool, pads: bool) -> dict[str, Any]:
    """The arguments of one process's loader."""
    dataset = arguments["dataset"]
    if "sampler" in arguments:  # each item is a batch already
        shard = BatchSamplerShard(BatchSampler(arguments.pop("sampler"), 1, False), processes, rank, splits, pads)
        return arguments | {"batch_size": 1, "batch_sampler": shard, "collate_fn": _OfOne(arguments["collate_fn"])}
    if not isinstance(dataset, IterableDataset):
        return arguments | {
            "batch_sampler": BatchSamplerShard(arguments["batch_sampler"], processes, rank, splits, pads)
        }
    size: Any = arguments["batch_size"]
    if splits:
        require_divisible(size, processes)
        arguments["batch_size"] = size // processes
    if hasattr(dataset, "shard") and getattr(dataset, "num_shards", 0) >= processes:  # Hugging Face's
        return arguments | {"dataset": dataset.shard(num_shards=processes, index=rank)}
    shard_of_stream = IterableDatasetShard(dataset, size or 1, arguments["drop_last"], processes, rank, splits)
    return arguments | {"dataset": shard_of_stream}


class _OfOne:
    def __init__(self, collate: Any) -> None:
        self._collate = collate

    def __call__(self, items: list[Any]) -> Any:
        return self._collate(items[0])
