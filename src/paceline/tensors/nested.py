"""Walking and rebuilding the dicts, lists, tuples and dataclasses that hold tensors."""

import copy
import dataclasses
import operator
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

ARRAYS = (Tensor, np.ndarray)
_SIMPLE = frozenset((str, int, float, bool, bytes, type(None)))


def children(value: Any) -> dict[Any, Any] | None:
    """What a container holds, by key, index or field name. None for anything else."""
    if type(value) in _SIMPLE or isinstance(value, Tensor):
        return None
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if isinstance(value, Mapping):
        return dict(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def rebuild(like: Any, items: Mapping[Any, Any]) -> Any:
    """A container of the same type as `like`, holding `items`."""
    if isinstance(like, list | tuple):
        return type(like)(*items.values()) if hasattr(like, "_fields") else type(like)(items.values())
    if isinstance(like, Mapping) and not isinstance(like, MutableMapping):
        return type(like)(items)  # type: ignore[call-arg]
    result = copy.copy(like)  # keeps attributes that a subclass adds
    if isinstance(like, Mapping) and not isinstance(like, dict):  # it may wrap a dict, which the copy would share
        attributes = getattr(result, "__dict__", {})
        attributes |= {name: copy.copy(each) for name, each in attributes.items() if isinstance(each, dict)}
    assign: Any = operator.setitem if isinstance(like, Mapping) else object.__setattr__  # it may be frozen
    for key, item in items.items():
        assign(result, key, item)
    return result


def leaves(value: Any) -> Iterator[Any]:
    items = children(value)
    if items is None:
        yield value
    else:
        for item in items.values():
            yield from leaves(item)


def tensors(value: Any) -> Iterator[Tensor]:
    return (leaf for leaf in leaves(value) if isinstance(leaf, Tensor))


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply `function` to each leaf. Containers in which nothing changed are not copied."""
    items = children(value)
    if items is None:
        return function(value)
    mapped = {key: map_leaves(function, item) for key, item in items.items()}
    return value if all(mapped[key] is item for key, item in items.items()) else rebuild(value, mapped)


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    return map_leaves(lambda leaf: function(leaf) if isinstance(leaf, Tensor) else leaf, value)


def to_device(value: Any, device: torch.device, was_pinned_for_this: bool) -> Any:
    """Move every tensor, and every other object that has a `to` method."""
    overlap = device.type == "cuda"  # the one device whose copies are known to keep the stream's order

    def move(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            # A pinned buffer of the script's own may be filled again before a copy that is queued has read it.
            return leaf.to(device, non_blocking=overlap and (was_pinned_for_this or not leaf.is_pinned()))
        return leaf.to(device) if device.type != "cpu" and hasattr(leaf, "to") else leaf

    return map_leaves(move, value)


def is_column(value: Any, samples: int | None) -> bool:
    """Whether a sequence has an item for each sample, like a list of texts, and not one for each field."""
    if not isinstance(value, list | tuple) or hasattr(value, "_fields"):
        return False
    if _SIMPLE.issuperset(map(type, value)):
        return True
    arrays = [leaf for leaf in leaves(value) if isinstance(leaf, ARRAYS)]
    if not arrays and all(children(item) is None for item in value):
        return True
    if isinstance(value, tuple) and all(isinstance(item, (*ARRAYS, list, tuple)) for item in value):
        # A tuple is a record, unless its items are plainly ragged samples, as `zip(*batch)` gives.
        return len(value) == samples and len(value) > 2 and not _all_have_rows(arrays, samples)
    if not arrays:
        return samples is None or len(value) == samples or not _all_have_rows(value, samples)
    return len(value) == samples and not _all_have_rows(arrays, samples)


def _all_have_rows(items: Any, rows: int | None) -> bool:
    return all((item.shape[:1] == (rows,)) if isinstance(item, ARRAYS) else _length(item) == rows for item in items)


def _length(item: Any) -> int:
    return len(item) if isinstance(item, list | tuple) else -1


def describe(value: Any) -> str:
    """The shape of a value without its data, for comparing processes and for error messages."""
    if isinstance(value, ARRAYS):
        return f"{value.dtype} {tuple(value.shape)}"
    items = children(value)
    if items is None:
        return "number" if isinstance(value, int | float) else type(value).__name__
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(describe, value))}]"
    return "{" + ", ".join(f"{key!r}: {describe(item)}" for key, item in items.items()) + "}"
