"""Spreading a model over GPUs, memory and disk. The arguments are Accelerate's."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from os import PathLike
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from paceline.bigmodel import copying, headers, memory, planning
from paceline.bigmodel.installing import install
from paceline.bigmodel.layers import every_tensor, infer_auto_device_map, read_device_map, read_dtype, require_model
from paceline.bigmodel.placing import Placer
from paceline.bigmodel.planning import ON_HOST, Device
from paceline.bigmodel.spilling import Spill
from paceline.bigmodel.stored import Stored
from paceline.config import kinds
from paceline.config.errors import PacelineError
from paceline.tuning.allocator import return_freed_memory

M = TypeVar("M", bound=nn.Module)
Location = str | PathLike[str]


def load_checkpoint_and_dispatch(
    model: M,
    checkpoint: Location,
    device_map: str | Mapping[str, Any] | None = None,
    max_memory: Mapping[Any, int | str] | None = None,
    no_split_module_classes: Sequence[str] | None = None,
    offload_folder: Location | None = None,
    offload_buffers: bool = False,
    dtype: str | torch.dtype | None = None,
    offload_state_dict: bool | None = None,
    skip_keys: str | Sequence[str] | None = None,
    preload_module_classes: Sequence[str] | None = None,
    force_hooks: bool = False,
    strict: bool | None = None,
    full_state_dict: bool = True,
    broadcast_from_rank0: bool = False,
    *,
    activation_memory: int | str | None = None,
    quantization: str | None = None,
) -> M:
    """Fill a model, which may be empty, from a file, a folder or a Hub id. Weights on the host are not copied.

    A weight that the checkpoint lacks is an error, unless `strict` is False. If it is True, so is one too many.
    """
    require_model(model)
    if broadcast_from_rank0 or not full_state_dict:
        raise PacelineError("Each process reads whole weights from the files itself. For shards, use load_model.")
    if (dtype := read_dtype(dtype)) and not (dtype.is_floating_point and dtype.itemsize > 1):
        raise PacelineError(f"Casting to {dtype} would destroy the weights. To quantise them, pass quantization=.")
    if hasattr(model, "_orig_mod"):
        raise PacelineError("Load the model itself, and compile it afterwards.")
    stored = Stored.of(checkpoint)
    return_freed_memory()  # a download's buffers would stay in the process, on top of its budget
    stored.match(model, model.state_dict(), strict)
    if device_map is None and max_memory is None:
        device_map = {"": "cpu"}
    if not isinstance(device_map, Mapping):
        options: Any = {"activation_memory": activation_memory, "quantization": quantization}
        strategy = kinds.one_of(*planning.STRATEGIES).read(device_map or "auto", "device_map")
        options |= {"strategy": strategy, "offload_buffers": offload_buffers}
        device_map = infer_auto_device_map(model, max_memory, no_split_module_classes, dtype, **options)
    budgets = {} if max_memory is None else memory.for_weights(memory.read_budgets(max_memory), activation_memory)
    values = {name: partial(stored.tensor, name) for name in stored.entries}
    if unknown := values.keys() - dict(every_tensor(model)).keys():
        raise PacelineError(f"{min(unknown)} is state that only the model's own load_state_dict can load.")
    places = read_device_map(model, device_map)
    placer = _placer(places, getattr(device_map, "main_device", None), offload_folder)
    placer.dtype, placer.quantization = dtype, quantization
    # torch.save overwrites a file in place, which would pull the weights from under the model that it saves.
    placer.may_stay_mapped = lambda name: name not in values or stored.entries[name].strides is None
    budget = budgets.get("cpu", getattr(device_map, "host_budget", None))
    _load_generation_config(model, checkpoint)
    install(model, places, placer, values, budget, offload_buffers, skip_keys, force_hooks)
    return model


def dispatch_model(
    model: M,
    device_map: Mapping[str, Any],
    main_device: Any = None,
    state_dict: Mapping[str, Tensor] | None = None,
    offload_dir: Location | None = None,
    offload_index: Mapping[str, Any] | None = None,
    offload_buffers: bool = False,
    skip_keys: str | Sequence[str] | None = None,
    preload_module_classes: Sequence[str] | None = None,
    force_hooks: bool = False,
) -> M:
    """Spread a model that has its weights. Any that it lacks come from `state_dict` or from an offload index."""
    require_model(model)
    places, given = read_device_map(model, device_map), dict(state_dict or {})
    values: dict[str, Callable[[], Tensor]] = {name: tensor.detach for name, tensor in given.items()}
    lacking = {name: tensor for name, tensor in every_tensor(model) if tensor.is_meta and name not in given}
    if lacking and (entries := headers.read_offloaded(offload_dir, offload_index)):
        stored = Stored({name: entries[name] for name in lacking.keys() & entries}, "its offloaded weights")
        stored.match(model, lacking, strict=True)
        values |= {name: partial(stored.tensor, name) for name in stored.entries}
    for name, tensor in every_tensor(model):
        if name in given and given[name].shape != tensor.shape:
            raise PacelineError(f"{name} is {tuple(tensor.shape)} here, but {tuple(given[name].shape)} in state_dict.")
    main_device = getattr(device_map, "main_device", None) if main_device is None else main_device
    placer, budget = _placer(places, main_device, offload_dir), getattr(device_map, "host_budget", None)
    install(model, places, placer, values, budget, offload_buffers, skip_keys, force_hooks)
    return model


def cpu_offload(
    model: M,
    execution_device: Any = None,
    offload_buffers: bool = False,
    state_dict: Mapping[str, Tensor] | None = None,
    preload_module_classes: Sequence[str] | None = None,
) -> M:
    """Keep all weights in the host's memory, and stream them to the device: by default, the one that they are on."""
    return dispatch_model(model, {"": "cpu"}, or_own(execution_device, model), state_dict, None, None, offload_buffers)


def disk_offload(
    model: M,
    offload_dir: Location,
    execution_device: Any = None,
    offload_buffers: bool = False,
    preload_module_classes: Sequence[str] | None = None,
) -> M:
    """Keep all weights on disk, and run on the device: by default, the one that they are on."""
    device = or_own(execution_device, model)
    return dispatch_model(model, {"": "disk"}, device, None, offload_dir, None, offload_buffers)


def _load_generation_config(model: Any, checkpoint: Location) -> None:
    """As `from_pretrained` does, unless the script has set one: it holds such things as the tokens to stop at."""
    own = getattr(model, "generation_config", None)
    if own is not None and own == type(own).from_model_config(model.config):
        folder = headers.local_path(checkpoint)
        if headers.is_hub_id(checkpoint) or (folder / "generation_config.json").is_file():
            with suppress(OSError):  # the Hub has none
                model.generation_config = type(own).from_pretrained(str(folder))


def or_own(device: Any, model: nn.Module) -> Any:
    require_model(model)
    own = next((each.device for each in model.parameters() if not each.is_meta), "cpu")
    return own if device is None else device


def _placer(device_map: Mapping[str, Device], main_device: Any, folder: Any) -> Placer:
    devices = [memory.torch_device(each) for each in device_map.values() if each not in ON_HOST]
    main = next(iter(devices), torch.device("cpu")) if main_device is None else memory.execution_device(main_device)
    return Placer(main, copying.link_maker(main) is not None, Spill(folder))
