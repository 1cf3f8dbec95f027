"""One way to read and set the state of an object with `state_dict`, a random generator or a plain record."""

import random
from argparse import Namespace
from dataclasses import fields, is_dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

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
        case _ if is_dataclass(value):
            if unknown := state.keys() - state_of(value).keys():
                raise PacelineError(f"The checkpoint has a field {min(unknown)}, which {type(value).__name__} lacks.")
            for name, each in state.items():
                object.__setattr__(value, name, each)  # it may be frozen
        case _:
            _items(value).clear()
            for key, each in state.items():  # a Counter's `update` would add
                _items(value)[key] = each


def _items(record: Any) -> dict[Any, Any]:
    return record if isinstance(record, dict) else vars(record)
