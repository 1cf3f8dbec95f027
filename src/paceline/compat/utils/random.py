"""Seeds. Each process has one random stream, and nothing keeps those equal unless it is asked to."""

from typing import Any

import torch

from paceline.compat.state import PartialState
from paceline.config.errors import InvalidValueError
from paceline.runtime import world


def set_seed(seed: int, device_specific: bool = False, deterministic: bool = False) -> None:
    world.set_seed(seed := seed + (PartialState().process_index if device_specific else 0))
    torch.manual_seed(seed)  # also for every device
    if deterministic:
        torch.use_deterministic_algorithms(True)


def synchronize_rng_state(rng_type: Any, generator: torch.Generator | None = None) -> None:
    """Give all processes the main one's state."""
    kind = str(rng_type)
    if kind == "generator" and generator is None:
        raise InvalidValueError("To synchronise a generator, pass it.")
    if kind in ("generator", "torch"):
        chosen = generator if kind == "generator" and generator is not None else torch.default_generator
        read, write = chosen.get_state, chosen.set_state
    else:
        read, write = (getattr(torch.get_device_module(kind), name) for name in ("get_rng_state", "set_rng_state"))
    write(torch.from_numpy(PartialState()._world.exchange(f"synchronising the {kind} generator", read().numpy())[0]))


def synchronize_rng_states(rng_types: list[Any], generator: torch.Generator | None = None) -> None:
    for kind in rng_types:
        synchronize_rng_state(kind, generator)
