"""One way to read and set the state of an object with `state_dict`, a random generator or a plain record."""

import random
from argparse import Namespace
from dataclasses import fields, is_dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from paceline.config.errors import PacelineError


def is_generator(value: Any) -> bool:
    kinds = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
    return isinstance(value, kinds) and not isinstance(value, random.SystemRandom)


def has_state_dict(value: Any) -> bool:
    return all(callable(getattr(value, name, None)) for name in ("state_dict", "load_state_dict"))


def is_record(value: Any) -> bool:
    """Whether its fields or items are its state."""
    return not has_state_dict(value) and (isinstance(value, dict | SimpleNamespace | Namespace) or is_dataclass(value))


def state_of(value: Any) -> Any:
    match value:
        case torch.Generator():
            return value.get_state().numpy()
        case np.random.Generator():
            return value.bit_generator.state
        case np.random.RandomState():
            return value.get_state(legacy=False)
        case random.Random():
            return value.getstate()
    if not is_record(value):
        return value.state_dict()
    if is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in fields(value)}
    return dict(_items(value))


def load_into(value: Any, state: Any) -> None:
    match value:
        case torch.Generator():
            value.set_state(torch.from_numpy(state))
        case np.random.Generator():
            value.bit_generator.state = state
        case np.random.RandomState():
            value.set_state(state)
        case random.Random():
            value.setstate(state)
        case _ if not is_record(value):
            value.load_state_dict(state)
        case _:
            _refill(value, state, set())


def _refill(old: Any, new: Any, filled: set[int]) -> Any:
    """In place where that can be, since an optimizer or a variable may hold `old` too. Returns what has the value."""
    is_tensor = isinstance(old, Tensor) and isinstance(new, Tensor) and old.layout == new.layout == torch.strided
    if id(old) in filled or old is new:  # two entries may have begun as one object
        return new
    filled.add(id(old))
    if (
        is_tensor
        and (old.shape, old.dtype) == (new.shape, new.dtype)
        and old.is_contiguous()
        and not old.is_inference()
    ):
        old.detach().copy_(new)
    elif isinstance(old, list) and isinstance(new, list):
        old[:] = [_refill(old[at] if at < len(old) else None, each, filled) for at, each in enumerate(new)]
    elif is_dataclass(old) and isinstance(new, dict):
        if unknown := new.keys() - state_of(old).keys():
            raise PacelineError(f"The checkpoint has a field {min(unknown)}, which {type(old).__name__} lacks.")
        for name, each in new.items():
            object.__setattr__(old, name, _refill(getattr(old, name), each, filled))  # it may be frozen
    elif is_record(old) and isinstance(new, dict):
        items, before = _items(old), state_of(old)
        items.clear()
        for key, each in new.items():
            items[key] = _refill(before.get(key), each, filled)
    else:
        return new
    return old


def _items(record: Any) -> dict[Any, Any]:
    return record if isinstance(record, dict) else vars(record)
