"""What samplers and streams carry from one pass to the next: a counter, a generator, a list shuffled in place."""

import copy
from collections.abc import Iterator
from pathlib import PosixPath, WindowsPath
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from paceline.data import inspection
from paceline.runtime import stateful

_MOST_ITEMS = 10_000_000  # anything larger is the data itself
_SCALARS = {bool, int, float, str, type(None), np.int32, np.int64, np.float32, np.float64, PosixPath, WindowsPath}

Changes = list[dict[str, Any]]
"""For each owner, the attributes that are no longer as they were at `prepare`."""


class Attributes:
    """Only changes are kept, since settings such as `rank` must stay those of the run that loads."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._loader = loader
        streams = [loader.dataset] if isinstance(loader.dataset, IterableDataset) else []
        self._owners = [loader, *inspection.samplers(loader), *streams]
        self._initial = [
            {name: _copy(value) for name, value in self._items(owner) if _is_plain(value)} for owner in self._owners
        ]

    def changes(self, only_generators: bool = False) -> Changes:
        return [
            {
                name: {"generator": stateful.state_of(value)} if stateful.is_generator(value) else _copy(value)
                for name, value in self._items(owner)
                if stateful.is_generator(value)
                or not (only_generators or (name in initial and _equal(value, initial[name])) or not _is_plain(value))
            }
            for owner, initial in zip(self._owners, self._initial, strict=True)
        ]

    def restore(self, changes: Changes) -> None:
        for owner, initial, changed in zip(self._owners, self._initial, changes, strict=True):
            for name, value in (initial | changed).items():
                _assign(owner, name, value)

    def restore_torch_generators(self, changes: Changes) -> None:
        """These may be shared with other loaders, so reading this one again does not bring them up to date."""
        for owner, changed in zip(self._owners, changes, strict=True):
            if isinstance(getattr(owner, "generator", None), torch.Generator) and "generator" in changed:
                _assign(owner, "generator", changed["generator"])

    def only_epochs(self, changes: Changes) -> Changes:
        """What still holds of changes that were made to another loader."""
        epochs = next(({"epoch": each["epoch"]} for each in changes if "epoch" in each), {})
        return [epochs if "epoch" in initial else {} for initial in self._initial]

    def _items(self, owner: Any) -> Iterator[tuple[str, Any]]:
        if owner is self._loader:
            return iter([("generator", owner.generator)])
        return (item for item in getattr(owner, "__dict__", {}).items() if item[1] is not self._loader.dataset)


def _is_plain(value: Any) -> bool:
    if type(value) is np.ndarray:
        return value.dtype.kind in "biuf" and value.size <= _MOST_ITEMS
    if type(value) is torch.Tensor:
        return value.is_cpu and value.layout == torch.strided and value.numel() <= _MOST_ITEMS
    if type(value) is not list:
        return type(value) in _SCALARS
    if value and type(value[0]) is list:
        are_lists = set(map(type, value)) == {list}
        return are_lists and sum(map(len, value)) <= _MOST_ITEMS and all(map(_is_plain, value))
    return len(value) <= _MOST_ITEMS and set(map(type, value)) <= _SCALARS


def _copy(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.detach().clone()
    is_nested = type(value) is list and value and type(value[0]) is list
    return list(map(_copy, value)) if is_nested else copy.copy(value)


def _equal(present: Any, kept: Any) -> bool:
    if type(present) is not type(kept):
        return False
    if isinstance(kept, np.ndarray):
        return np.array_equal(present, kept)
    if isinstance(kept, torch.Tensor):
        return _is_plain(present) and present.dtype == kept.dtype and torch.equal(present, kept)
    return (type(kept) is not list or _is_plain(present)) and bool(present == kept)


def _assign(owner: Any, name: str, value: Any) -> None:
    present = getattr(owner, name, None)
    if isinstance(value, dict):
        if stateful.is_generator(present):
            stateful.load_into(present, value["generator"])
    elif _equal(present, value) or not _is_plain(present):
        return
    elif isinstance(present, torch.Tensor) and present.is_shared() and present.shape == value.shape:
        present.copy_(value)  # persistent workers watch it
    else:
        setattr(owner, name, _copy(value))
