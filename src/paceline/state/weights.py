"""A model's weights alone: whole for the script or a file, and from a file into the shards."""

from collections.abc import Hashable
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from paceline.bigmodel import headers
from paceline.bigmodel.quantising import is_quantised
from paceline.bigmodel.stored import Stored
from paceline.checkpoint.shards import as_parts
from paceline.checkpoint.storage import failing_as
from paceline.config.errors import PacelineError, require_same
from paceline.parallel.empty import require_filled
from paceline.runtime.layout import Layout
from paceline.runtime.world import World
from paceline.state import modules
from paceline.state.stages import from_stage
from paceline.tensors import mapped, sharded
from paceline.tensors.elsewhere import is_elsewhere, is_staged
from paceline.zero.holding import holder_of


def whole_state(layout: Layout, model: nn.Module, call: str, keeps: bool = True) -> dict[str, Any]:
    """The model's `state_dict`, with each split tensor gathered on the CPU. Without `keeps`, it only takes part."""
    require_filled(model)
    state = modules.live_state(model)
    if holder := holder_of(model):
        layout.world.exchange(f"{call} of a model that DeepSpeed holds", None)
        return holder.gathered(state, keeps)  # type: ignore[no-any-return]
    if not any(sharded.is_sharded(each) or is_staged(each) for each in (*state.values(), *model.parameters())):
        return state
    layout.world.exchange(f"{call} of a split model", None)
    absent = layout.pipeline.exchange(call, {name for name, each in state.items() if is_elsewhere(each)})
    staged = set().union(*absent)
    spread = {name: each for name, each in state.items() if name in staged or sharded.is_sharded(each)}
    gathered: dict[Hashable, Tensor | None] = {}
    for name, tensor in spread.items():
        if (key := sharded.identity(tensor)) not in gathered:
            whole = sharded.whole(tensor) if sharded.is_sharded(tensor) else tensor
            if name in staged:
                whole = from_stage(layout.pipeline, [name in each for each in absent].index(False), whole)
            gathered[key] = whole if keeps else None
        state[name] = gathered[key]
    return state


def load_weights(world: World, model: nn.Module, path: object) -> None:
    stored = Stored({}, str(path))

    @failing_as("The model's weights cannot be loaded")
    def check() -> str:
        nonlocal stored
        if not isinstance(model, nn.Module):
            raise PacelineError(f"load_model needs a model, but got {type(model).__name__}.")
        live = modules.weights_of(model)
        if empty := next((name for name, each in live.items() if getattr(each, "is_meta", False)), None):
            raise PacelineError(f"{empty} has no memory to load into. Pass the model to prepare first.")
        if name := next((name for name, each in live.items() if is_quantised(each)), None):
            raise PacelineError(f"{name} is quantised. Load a new model with load_checkpoint_and_dispatch.")
        stored = Stored(headers.read_entries(path), str(path))
        stored.match(model, live, strict=True)
        return str(path) if headers.is_hub_id(path) else str(Path(str(path)).expanduser().absolute())

    @failing_as("The model's weights were loaded only in part")
    def load() -> None:
        live = modules.live_state(model)
        for name, target in live.items():
            modules.fill(target, as_parts(tensor := stored.tensor(modules.plain_name(name))))
            mapped.release(tensor)  # what has been read counts as this process's memory
        modules.load_filled(model, live)

    require_same("the path of load_model", world.exchange_result("load_model", check), "Pass the same on all.")
    world.exchange_result("load_model", load)
