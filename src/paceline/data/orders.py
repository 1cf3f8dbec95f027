"""The order of torch's own shuffle, without a Python list as long as the data."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

import torch
from torch.utils.data import BatchSampler, RandomSampler

_CHUNK = 2**14


def lean(sampler: Any) -> Any:
    """A sampler to iterate over once, with the same batches and the same draws at the same moments."""
    shuffle: Any = sampler.sampler if type(sampler) is BatchSampler else None
    if type(shuffle) is not RandomSampler or shuffle.replacement or len(shuffle) != len(shuffle.data_source):
        return sampler
    return BatchSampler(chain.from_iterable(_chunks(shuffle)), sampler.batch_size, sampler.drop_last)


def _chunks(shuffle: RandomSampler) -> Iterator[list[int]]:
    length, generator = len(shuffle), shuffle.generator
    if generator is None:
        generator = torch.Generator().manual_seed(int(torch.empty((), dtype=torch.int64).random_()))
    dtype = torch.int32 if length < 2**31 else torch.int64
    order = torch.randperm(length, generator=generator, dtype=dtype)
    for start in range(0, length, _CHUNK):
        yield order[start : start + _CHUNK].tolist()
    if generator is shuffle.generator:  # torch shuffles once more, and the next epoch's order depends on that
        torch.randperm(length, generator=generator, dtype=dtype, out=order)
