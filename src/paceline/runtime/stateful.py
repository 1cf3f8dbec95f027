"""One way to read and set the state of an object with `state_dict`, or of a random generator."""

import random
from typing import Any

import numpy as np
import torch


def is_generator(value: Any) -> bool:
    kinds = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
    return isinstance(value, kinds) and not isinstance(value, random.SystemRandom)


def has_state_dict(value: Any) -> bool:
    return all(callable(getattr(value, name, None)) for name in ("state_dict", "load_state_dict"))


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
    return value.state_dict()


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
        case _:
            value.load_state_dict(state)
