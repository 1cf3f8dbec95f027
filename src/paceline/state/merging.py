"""`paceline merge-weights`."""

from collections.abc import Hashable
from typing import Any

from paceline.checkpoint import export
from paceline.checkpoint.reading import opened
from paceline.checkpoint.shards import Parts
from paceline.checkpoint.storage import failing_as, folder_at
from paceline.config import environment
from paceline.config.errors import PacelineError
from paceline.config.settings import Config
from paceline.runtime.world import join


def merge_weights(checkpoint: str, output: str, number: int, most_bytes: int) -> int:
    """Return how many tensors the model has."""
    source, target = folder_at(checkpoint), folder_at(output)
    with environment.patched({"WORLD_SIZE": "1"}):  # also where a scheduler started this process
        world, device = join(Config(cpu=True))
    with opened(world, source, device, None) as saved, failing_as(f"Could not write the model in {target}"):
        if number >= (count := len(saved.state("shared", "kinds")["models"])):
            raise PacelineError(f"{source} has {count} models, numbered from 0, so there is no model {number}.")
        state: dict[str, Any] = saved.weights("shared", "models", number)
        joined: dict[Hashable, Any] = {}
        for name, value in state.items():
            if isinstance(value, Parts):  # tied weights have the same blocks, and must come out as one tensor
                state[name] = (
                    joined[value.place] if value.place in joined else joined.setdefault(value.place, value.whole())
                )
        export.write_model(None, state, target, most_bytes)
    return len(state)
