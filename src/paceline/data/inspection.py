"""What a loader's sampler and dataset say about how it can be divided."""

from collections.abc import Iterator, Sized
from typing import Any

import numpy as np
from torch.utils import data

from paceline.config.errors import PacelineError
from paceline.tensors.fingerprint import fingerprint

_ROWS_COMPARED = 64


def samplers(loader: data.DataLoader[Any]) -> Iterator[Any]:
    """The sampler that yields the loader's keys, then each one that it wraps."""
    sampler: Any = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    while sampler is not None:
        yield sampler
        sampler = getattr(sampler, "sampler", None)


def has_plain_samplers(loader: data.DataLoader[Any]) -> bool:
    """True if the order is known to follow from the shared random stream and the loader's generators."""
    plain = (data.BatchSampler, data.SequentialSampler, data.RandomSampler)
    return all(type(sampler) in plain for sampler in samplers(loader))


def generators(loader: data.DataLoader[Any]) -> list[Any]:
    found = (getattr(owner, "generator", None) for owner in (loader, *samplers(loader)))
    return [generator for generator in found if hasattr(generator, "get_state")]


def is_split_by_rank(loader: data.DataLoader[Any], processes: int) -> bool:
    for sampler in samplers(loader):
        replicas = getattr(sampler, "num_replicas", 1)
        if replicas not in (1, None) and hasattr(sampler, "rank"):
            if replicas != processes:
                raise PacelineError(
                    f"The loader's {type(sampler).__name__} divides the data among {replicas} processes, "
                    f"but the job has {processes}. Remove the sampler: prepare divides the data."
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
