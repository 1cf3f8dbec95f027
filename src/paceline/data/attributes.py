"""What samplers and streams carry from one pass to the next: a counter, a generator, a list shuffled in place."""

import copy
import math
from collections import defaultdict
from collections.abc import Iterator
from pathlib import PosixPath, WindowsPath
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, Sampler

from paceline.data import inspection
from paceline.runtime import stateful

_MOST_ITEMS = 10_000_000  # anything larger is the data itself
_CONTAINER_COST = 10  # in items
_MOST_DEPTH = 4
_SCALARS = {bool, int, float, str, type(None), np.int32, np.int64, np.float32, np.float64, PosixPath, WindowsPath}

Changes = dict[str, dict[str, Any]]
"""The "generators", and the "values" that are no longer as they were at `prepare`, by `owner.attribute`."""


class Attributes:
    """Only changes are kept, since settings such as `rank` must stay those of the run that loads."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._loader = loader
        self._owners: dict[str, Any] = {"loader": loader}
        for number, sampler in enumerate(inspection.samplers(loader)):
            self._add_owner(f"sampler{number}", sampler)
        if isinstance(loader.dataset, IterableDataset):
            self._add_owner("stream", loader.dataset)
        self._initial = {path: _copy(value) for path, value in self._items() if _is_plain(value)}

    def changes(self, only_generators: bool = False) -> Changes:
        items = dict(self._items())
        changed = (path for path, value in items.items() if not _equal(value, self._initial.get(path, self)))
        return {
            "generators": {
                path: stateful.state_of(each) for path, each in items.items() if stateful.is_generator(each)
            },
            "values": {}
            if only_generators
            else {path: _copy(items[path]) for path in changed if _is_plain(items[path])},
        }

    def restore(self, changes: Changes) -> None:
        present = dict(self._items())
        for path, state in changes["generators"].items():
            if stateful.is_generator(present.get(path)):
                stateful.load_into(present[path], state)
        for path, value in (self._initial | changes["values"]).items():
            owner, _, name = path.rpartition(".")
            old = present.get(path)
            if owner not in self._owners or _equal(old, value) or not _is_plain(old):
                continue
            if isinstance(old, torch.Tensor) and old.is_shared() and old.shape == value.shape:
                old.copy_(value)  # persistent workers watch it
            else:
                setattr(self._owners[owner], name, _copy(value))

    def restore_torch_generators(self, changes: Changes) -> None:
        """These may be shared with other loaders, so reading this one again does not bring them up to date."""
        for path, value in self._items():
            if path.endswith(".generator") and isinstance(value, torch.Generator) and path in changes["generators"]:
                stateful.load_into(value, changes["generators"][path])

    def only_epochs(self, changes: Changes) -> Changes:
        """What still holds of changes that were made to another loader."""
        epochs = {path: value for path, value in changes["values"].items() if path.endswith(".epoch")}
        return {"generators": {}, "values": {path: value for path, value in epochs.items() if path in self._initial}}

    def _add_owner(self, path: str, owner: Any) -> None:
        if not any(owner is known for known in self._owners.values()):
            self._owners[path] = owner
            for name, value in getattr(owner, "__dict__", {}).items():
                is_several = type(value) in (list, tuple) and value and _is_owner(value[0])
                for number, part in enumerate(value if is_several else [value]):
                    if _is_owner(part):
                        self._add_owner(f"{path}.{name}[{number}]", part)

    def _items(self) -> Iterator[tuple[str, Any]]:
        for path, owner in self._owners.items():
            values = {"generator": owner.generator} if owner is self._loader else getattr(owner, "__dict__", {})
            yield from ((f"{path}.{name}", each) for name, each in values.items() if each is not self._loader.dataset)


def _is_owner(value: Any) -> bool:
    return isinstance(value, IterableDataset | Sampler)


def _is_plain(value: Any) -> bool:
    if type(value) is np.ndarray:
        return value.dtype.kind in "biuf" and value.size <= _MOST_ITEMS
    if type(value) is torch.Tensor:
        return value.is_cpu and value.layout == torch.strided and value.numel() <= _MOST_ITEMS
    return _size(value, _MOST_ITEMS, _MOST_DEPTH) <= _MOST_ITEMS


def _size(value: Any, most: float, depth: int) -> float:
    """How many scalars lists, tuples and dicts hold. Above `most` if they hold more, or anything else."""
    if type(value) in _SCALARS:
        return 1
    is_buckets = type(value) is defaultdict and value.default_factory is list
    if not (type(value) in (list, tuple, dict) or is_buckets) or len(value) > most or not depth:
        return math.inf
    items = [*value, *value.values()] if isinstance(value, dict) else value
    if set(map(type, items)) <= _SCALARS:
        return len(items) + _CONTAINER_COST
    size: float = _CONTAINER_COST
    for item in items:
        if (size := size + _size(item, most - size, depth - 1)) > most:
            break
    return size


def _copy(value: Any) -> Any:
    if isinstance(value, dict):
        copied = {key: _copy(item) for key, item in value.items()}
        return defaultdict(list, copied) if type(value) is defaultdict else copied
    if isinstance(value, list | tuple):
        return type(value)(value if set(map(type, value)) <= _SCALARS else map(_copy, value))
    return value.detach().clone() if isinstance(value, torch.Tensor) else copy.copy(value)


def _equal(present: Any, kept: Any) -> bool:
    if type(present) is not type(kept) or not _is_plain(present):
        return False
    if isinstance(kept, torch.Tensor | np.ndarray):
        return present.dtype == kept.dtype and present.shape == kept.shape and bool((present == kept).all())
    return bool(present == kept)
