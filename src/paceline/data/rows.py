"""Taking a batch from a `TensorDataset` with one indexing of each tensor, and not one for each sample."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Subset, TensorDataset, default_collate

_NOT_INDEXED = (torch.uint16, torch.uint32, torch.uint64)  # `index_select` lacks kernels for these


def can_take(loader: DataLoader[Any]) -> bool:
    dataset = loader.dataset
    while type(dataset) is Subset:
        dataset = dataset.dataset
    return type(dataset) is TensorDataset and loader.collate_fn is default_collate and loader.batch_sampler is not None


def take(dataset: Any, indices: list[Any]) -> list[Tensor] | None:
    """What collating the samples would give. None for indices or tensors of an unusual kind."""
    while type(dataset) is Subset:
        dataset, indices = dataset.dataset, [dataset.indices[index] for index in indices]
    if set(map(type, indices)) != {int} or min(indices) < 0 or not all(map(_is_plain, dataset.tensors)):
        return None
    index = torch.from_numpy(np.array(indices, dtype=np.int64))
    return [tensor.index_select(0, index) for tensor in dataset.tensors]


def _is_plain(tensor: Any) -> bool:
    is_dense = type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_nested
    return is_dense and tensor.is_cpu and tensor.dtype not in _NOT_INDEXED
