"""The files of a sharded model and its optimizer, as Trainer saves and loads them."""

import shutil
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from paceline.checkpoint import foreign
from paceline.checkpoint.shards import Parts, as_parts
from paceline.checkpoint.storage import LocalFolder, failing_as
from paceline.compat.utils.fsdp_plugin import parameters_of_modules
from paceline.compat.utils.modeling import is_peft_model
from paceline.config import environment
from paceline.config.errors import PacelineError
from paceline.parallel import empty
from paceline.parallel.blocks import find_blocks
from paceline.parallel.recomputing import Recomputed
from paceline.runtime import collectives
from paceline.state import modules, optimizers
from paceline.state.named.members import by_name, write_file, write_spread
from paceline.training.shards import rebind


def save_fsdp_model(
    fsdp_plugin: Any,
    accelerator: Any,
    model: nn.Module,
    output_dir: Any,
    model_index: int = 0,
    adapter_only: bool = False,
    use_dcp: bool = True,
) -> None:
    name = foreign.model_names(model_index)[-1 if fsdp_plugin.saves_shards else -2]
    _save(accelerator, "model", _weights(model, adapter_only), Path(output_dir, name))


def load_fsdp_model(
    fsdp_plugin: Any,
    accelerator: Any,
    model: nn.Module,
    input_dir: Any,
    model_index: int = 0,
    adapter_only: bool = False,
    use_dcp: bool = True,
) -> Any:
    live = _weights(model, adapter_only)
    saved = _read(accelerator, input_dir, foreign.model_names(model_index)[-2:], live)
    saved = {name: as_parts(each) if isinstance(each, Tensor) else each for name, each in saved.items()}
    if adapter_only and is_peft_model(model):
        modules.require_keys(list(live), saved, "the adapter")
        for name, tensor in live.items():
            modules.require_fit(tensor, saved[name], name)
        for name, tensor in live.items():
            modules.fill(tensor, saved[name])
    else:
        modules.plan_load(model, saved, "the model", lists_tied_once=True)()
    return nn.Module().load_state_dict({})  # Trainer reads the missing keys from it, and there are none


def save_fsdp_optimizer(
    fsdp_plugin: Any,
    accelerator: Any,
    optimizer: Any,
    model: nn.Module,
    output_dir: Any,
    optimizer_index: int = 0,
    use_dcp: bool = True,
) -> None:
    name = foreign.optimizer_names(optimizer_index)[fsdp_plugin.saves_shards]
    _save(accelerator, "optimizer", by_name(optimizer, [model]), Path(output_dir, name))


def load_fsdp_optimizer(
    fsdp_plugin: Any,
    accelerator: Any,
    optimizer: Any,
    model: nn.Module,
    input_dir: Any,
    optimizer_index: int = 0,
    adapter_only: bool = False,
    use_dcp: bool = True,
) -> None:
    optimizer = getattr(optimizer, "optimizer", optimizer)
    saved = _read(accelerator, input_dir, foreign.optimizer_names(optimizer_index), modules.weights_of(model))
    state = optimizers.read_own_part(optimizer, saved)
    optimizers.require_fit(optimizer, state, [], None, "The optimizer")
    optimizers.load(optimizer, state)


def merge_fsdp_weights(
    checkpoint_dir: Any, output_path: Any, safe_serialization: bool = True, remove_checkpoint_dir: bool = False
) -> None:
    source, target = Path(checkpoint_dir), Path(output_path)
    if not (source / ".metadata").is_file():
        raise PacelineError(f"{source} has no shards. Name a folder such as checkpoint/pytorch_model_fsdp_0.")
    if remove_checkpoint_dir and target.resolve().is_relative_to(source.resolve()):
        raise PacelineError(f"{target} is in {source}, and would be removed with it.")
    saved = foreign.read_file(LocalFolder(source.parent), source)
    state = {name: each.whole() if isinstance(each, Parts) else each for name, each in saved.items()}
    target.mkdir(parents=True, exist_ok=True)
    write_file(state, target / foreign.model_names(0)[not safe_serialization])
    if remove_checkpoint_dir:
        shutil.rmtree(source)


def fsdp2_prepare_model(accelerator: Any, model: nn.Module) -> nn.Module:
    """Shard a model that is no part of the Accelerator's checkpoints."""
    return accelerator._preparer.model(model)  # type: ignore[no-any-return]


def fsdp2_load_full_state_dict(
    accelerator: Any, model: nn.Module, full_sd: dict[str, Any], cpu_offload: bool = False
) -> nn.Module:
    """Only the main process need have the weights."""
    for name, live in modules.weights_of(model).items():
        whole = collectives.broadcast(accelerator._world, full_sd[name] if accelerator.is_main_process else None, 0)
        modules.fill(live, as_parts(whole))
    empty.note_filled(model)
    return model


def fsdp2_switch_optimizer_parameters(optimizer: Any, mapping: dict[Any, Any]) -> None:
    """`prepare` does this by itself, and needs no mapping."""
    rebind(optimizer)


def fsdp2_apply_ac(accelerator: Any, model: nn.Module) -> nn.Module:
    for block in find_blocks(model, accelerator._config.blocks).values():
        Recomputed(block)
    return model


def get_parameters_from_modules(modules: Any, model: nn.Module, device: Any) -> set[nn.Parameter]:
    return set(parameters_of_modules(modules, model))


def enable_fsdp_ram_efficient_loading() -> None:
    environment.update({"ACCELERATE_USE_FSDP": "True", "FSDP_CPU_RAM_EFFICIENT_LOADING": "True"})


def disable_fsdp_ram_efficient_loading() -> None:
    environment.update({"FSDP_CPU_RAM_EFFICIENT_LOADING": "False"})


def _weights(model: nn.Module, adapter_only: bool) -> dict[str, Any]:
    state = modules.weights_of(model)
    if adapter_only and is_peft_model(model):
        # PEFT gathers the tensors that it picks and renames, so it gets stand-ins that tell which they were.
        stand_ins = {name: torch.empty(each.shape, device="meta") for name, each in state.items()}
        live = {stand_ins[name]: each for name, each in state.items()}
        picked = import_module("peft").get_peft_model_state_dict(model, stand_ins, model.active_adapter)
        return {name: live[each] for name, each in picked.items()}
    return state


def _save(accelerator: Any, key: str, state: dict[str, Any], path: Path) -> None:
    @failing_as(f"Could not save {path}")
    def write() -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_spread(accelerator._world, key, state, path, accelerator.is_main_process)

    accelerator._world.exchange_result(f"saving {path.name}", write)


def _read(accelerator: Any, folder: Any, names: list[str], live: dict[str, Any]) -> Any:
    accelerator.wait_for_everyone()
    for path in filter(Path.exists, (Path(folder, name) for name in names)):
        return foreign.read_file(LocalFolder(path.parent), path, live)
    raise PacelineError(f"{folder} has neither {' nor '.join(names)}.")
