"""A model's weights alone: whole for the script or a file, and from a file into the shards."""

import re
from collections.abc import Hashable
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from paceline.checkpoint import importing
from paceline.checkpoint.shards import as_parts
from paceline.checkpoint.storage import LocalFolder, failing_as, folder_at
from paceline.config.errors import PacelineError, require_same
from paceline.parallel.empty import require_filled
from paceline.runtime.layout import Layout
from paceline.runtime.world import World
from paceline.state import modules
from paceline.state.stages import from_stage
from paceline.tensors import sharded
from paceline.tensors.elsewhere import is_elsewhere, is_staged
from paceline.tensors.fingerprint import fingerprint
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
    files: list[Path] = []

    @failing_as("The model's weights cannot be loaded")
    def check() -> str:
        if not isinstance(model, nn.Module):
            raise PacelineError(f"load_model needs a model, but got {type(model).__name__}.")
        if not isinstance(folder := folder_at(path), LocalFolder):
            raise PacelineError(f"load_model reads local files, so download {folder} first.")
        files.extend(importing.weight_files(Path(folder.location)))
        _require_fit(model, modules.weights_of(model), files, str(folder))
        return folder.location

    @failing_as("The model's weights were loaded only in part")
    def load() -> None:
        live = modules.live_state(model)
        targets = {modules.plain_name(name): each for name, each in live.items()}
        for name, tensor in importing.read_tensors(files):
            if name in targets:
                modules.fill(targets[name], as_parts(tensor))
        modules.load_filled(model, live)

    require_same("the path of load_model", world.exchange_result("load_model", check), "Pass the same on all.")
    world.exchange_result("load_model", load)


def _require_fit(model: nn.Module, live: dict[str, Any], files: list[Path], where: str) -> None:
    if empty := next((name for name, each in live.items() if getattr(each, "is_meta", False)), None):
        raise PacelineError(f"{empty} has no memory to load into. Pass the model to prepare first.")
    ties = modules.tied({name: each for name, each in live.items() if isinstance(each, Tensor)})
    stored = {
        name: tensor.to("meta")
        for name, tensor in importing.read_tensors(files)
        if name in live or not _is_left_over(model, name)
    }
    for names in ties:  # a tied weight is stored under any one of its names
        found = [name for name in names if name in stored]
        copies = importing.read_tensors(files) if len(found) > 1 else ()
        if len({fingerprint(tensor) for name, tensor in copies if name in found}) > 1:
            raise PacelineError(f"{' and '.join(names)} are tied here, but differ in {where}.")
        stored |= {name: stored[found[0]] for name in names if found and name not in found}
    modules.require_keys(list(live), stored, f"the model and {where}")
    for name, tensor in stored.items():
        is_convertible = tensor.is_floating_point() and live[name].is_floating_point()
        modules.require_fit(live[name], tensor.to(live[name].dtype) if is_convertible else tensor, name)


def _is_left_over(model: nn.Module, name: str) -> bool:
    """Files on the Hub hold buffers that today's transformers computes, or no longer has."""
    patterns = [
        each for part in model.modules() for each in getattr(part, "_keys_to_ignore_on_load_unexpected", None) or ()
    ]
    return name in dict(model.named_buffers()) or any(re.search(pattern, name) for pattern in patterns)
