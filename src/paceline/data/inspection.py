"""What a loader's sampler and dataset say about how it can be divided."""

from collections.abc import Iterator, Sized
from typing import Any

import numpy as np
import torch
from torch.utils import data

from paceline.config.errors import PacelineError
from paceline.data.shares import Share, even_sizes
from paceline.tensors.fingerprint import fingerprint

_ROWS_COMPARED = 64
_PLAIN = (data.BatchSampler, data.SequentialSampler, data.RandomSampler)


def samplers(loader: data.DataLoader[Any]) -> Iterator[Any]:
    """The sampler that yields the loader's keys, then each one that it wraps."""
    sampler: Any = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    while sampler is not None:
        yield sampler
        sampler = getattr(sampler, "sampler", None)


def has_plain_samplers(loader: data.DataLoader[Any]) -> bool:
    """True if the order is known to follow from the shared random stream and the loader's generators."""
    return all(type(sampler) in _PLAIN for sampler in samplers(loader))


def draws_once(loader: data.DataLoader[Any]) -> bool:
    """True if the samplers are known to draw from the global stream only as they start."""
    known = (*_PLAIN, data.SubsetRandomSampler, data.WeightedRandomSampler, data.DistributedSampler, list, tuple, range)
    return all(type(sampler) in known for sampler in samplers(loader))


def generators(loader: data.DataLoader[Any]) -> list[torch.Generator]:
    found = (getattr(owner, "generator", None) for owner in (loader, *samplers(loader)))
    return [generator for generator in found if isinstance(generator, torch.Generator)]


def is_split_by_rank(loader: data.DataLoader[Any], processes: int) -> bool:
    for sampler in samplers(loader):
        replicas = getattr(sampler, "num_replicas", 1)
        if replicas not in (1, None) and hasattr(sampler, "rank"):
            if replicas != processes:
                raise PacelineError(
                    f"The loader's {type(sampler).__name__} divides the data among {replicas} processes, "
                    f"but {processes} have data of their own. Remove the sampler: prepare divides the data."
                )
            return True
    return False


def samples_before_padding(loader: data.DataLoader[Any]) -> int | None:
    """How many of a `DistributedSampler`'s indices are not repeats that only even out the processes."""
    *wrappers, sampler = samplers(loader)
    if type(sampler) is not data.DistributedSampler or sampler.drop_last:
        return None
    if [type(wrapper) for wrapper in wrappers] != [data.BatchSampler]:
        return None
    return len(range(sampler.rank, len(sampler.dataset), sampler.num_replicas))  # type: ignore[arg-type]


def shares_of_distributed_sampler(loader: data.DataLoader[Any]) -> Iterator[Share]:
    """For each of its batches, which samples are not repeats. Nothing, for any other loader."""
    if samples_before_padding(loader) is not None:
        batches, sampler = samplers(loader)
        real = even_sizes(len(sampler.dataset), sampler.num_replicas)
        for start in range(0, len(batches) * batches.batch_size, batches.batch_size):
            sizes = tuple(min(each - start, batches.batch_size) for each in real)
            yield Share(sizes, sizes[:1] * len(real))


def identity(loader: data.DataLoader[Any], processes: int | None) -> dict[str, Any]:
    """What must be as in a checkpoint for an epoch to go on. `processes` is given if they have data of their own."""
    dataset, (*_, innermost) = loader.dataset, samplers(loader)
    is_stream = isinstance(dataset, data.IterableDataset)
    counted = innermost if isinstance(innermost, data.SubsetRandomSampler) else dataset
    size = getattr(loader.batch_sampler, "batch_size", None)
    if type(innermost) is data.DistributedSampler and size is not None:  # its global batches suit any number
        size, processes = size * innermost.num_replicas, None
    return {
        "samples": len(counted) if isinstance(counted, Sized) and not is_stream else None,
        "subset": None if processes else _subset_mark(dataset, innermost),
        "batch_size": size if isinstance(size, int) else None,
        "drop_last": bool(loader.drop_last),
        "sampler": None if is_stream else type(innermost).__name__,
        "num_workers": max(loader.num_workers, 1) if is_stream else None,
        "processes": processes if processes != 1 else None,
    }


def origin(loader: data.DataLoader[Any]) -> list[int]:
    """The seeds and epochs that the loader was made with."""
    epochs = (getattr(owner, "epoch", None) for owner in (loader.dataset, *samplers(loader)))
    return [*(each.initial_seed() for each in generators(loader)), *(each for each in epochs if type(each) is int)]


def _subset_mark(*parts: Any) -> str | None:
    marks: list[Any] = []
    for part in parts:
        if isinstance(part, data.Subset | data.SubsetRandomSampler):
            indices = np.asarray(part.indices)
            marks += [indices.astype(np.int64) if indices.dtype.kind in "iu" else indices]
        if isinstance(part, data.Subset | data.ConcatDataset):
            marks += filter(
                None, [_subset_mark(*(part.datasets if isinstance(part, data.ConcatDataset) else [part.dataset]))]
            )
    return f"{fingerprint(marks):x}" if marks else None


def summary(loader: data.DataLoader[Any]) -> str:
    """What must be equal on all processes for them to be dividing the same data."""
    order = " of ".join(type(sampler).__name__ for sampler in samplers(loader))
    return f"{_summarise(loader.dataset)}, batch_size={loader.batch_size}, drop_last={loader.drop_last}, {order}"


def _summarise(dataset: Any) -> str:
    text = type(dataset).__name__
    if isinstance(dataset, Sized) and not isinstance(dataset, data.IterableDataset):
        text += f" of {len(dataset)} samples"
    if isinstance(dataset, data.Subset):
        indices = np.asarray(dataset.indices)
        text += f" (indices {indices[:3].tolist()}... #{fingerprint(indices):x}) from {_summarise(dataset.dataset)}"
    elif isinstance(dataset, data.ConcatDataset):
        text += f" ({'; '.join(map(_summarise, dataset.datasets))})"
    elif isinstance(dataset, data.TensorDataset):
        text += f" (contents #{fingerprint([tensor[:_ROWS_COMPARED] for tensor in dataset.tensors]):x})"
    return text
