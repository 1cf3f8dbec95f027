"""Models that are larger than memory. An offloaded weight keeps its values, and is never on the meta device."""

import re
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn

from paceline.bigmodel import dispatching, layers, memory, planning
from paceline.compat import hooks
from paceline.compat._variables import switch
from paceline.compat.utils import offload
from paceline.compat.utils.device_maps import check_device_map, get_balanced_memory, infer_auto_device_map
from paceline.compat.utils.modeling import load_checkpoint_in_model
from paceline.config.errors import InvalidValueError
from paceline.parallel import empty
from paceline.tensors import mapped

_CAST = (*(getattr(nn, f"Conv{way}{dims}d") for way in ("", "Transpose") for dims in (1, 2, 3)), nn.Linear)


def init_empty_weights(include_buffers: bool | None = None) -> AbstractContextManager[None]:
    return init_on_device(torch.device("meta"), include_buffers)


def init_on_device(device: Any, include_buffers: bool | None = None) -> AbstractContextManager[None]:
    return empty.init_on(
        device, switch("ACCELERATE_INIT_INCLUDE_BUFFERS") if include_buffers is None else include_buffers
    )


def dispatch_model(
    model: nn.Module,
    device_map: Mapping[str, Any],
    main_device: Any = None,
    state_dict: Mapping[str, Any] | None = None,
    offload_dir: Any = None,
    offload_index: Mapping[str, Any] | None = None,
    offload_buffers: bool = False,
    skip_keys: Any = None,
    preload_module_classes: list[str] | None = None,
    force_hooks: bool = False,
) -> nn.Module:
    check_device_map(model, device_map)  # transformers replaces this name for a while
    places = _places(model, device_map)
    if offload_dir is not None and offload_index is None:
        state_dict = _written_to(offload_dir, model, places) | dict(state_dict or {})
    options = offload_dir, offload_index, offload_buffers, skip_keys, None, force_hooks
    _remove_descriptions(model)
    dispatching.dispatch_model(model, places, main_device, state_dict, *options)
    return _describe(model, dict(device_map), main_device, skip_keys, force_hooks)


def cpu_offload(
    model: nn.Module,
    execution_device: Any = None,
    offload_buffers: bool = False,
    state_dict: Mapping[str, Any] | None = None,
    preload_module_classes: list[str] | None = None,
) -> nn.Module:
    return _offload(model, "cpu", execution_device, state_dict, None, offload_buffers)


def disk_offload(
    model: nn.Module,
    offload_dir: Any,
    execution_device: Any = None,
    offload_buffers: bool = False,
    preload_module_classes: list[str] | None = None,
) -> nn.Module:
    return _offload(model, "disk", execution_device, None, offload_dir, offload_buffers)


def cpu_offload_with_hook(
    model: nn.Module, execution_device: Any = None, prev_module_hook: hooks.UserCpuOffloadHook | None = None
) -> tuple[nn.Module, hooks.UserCpuOffloadHook]:
    hooks.add_hook_to_module(model, hook := hooks.CpuOffload(execution_device, prev_module_hook), append=True)
    return model, hooks.UserCpuOffloadHook(model, hook)


def load_checkpoint_and_dispatch(
    model: nn.Module,
    checkpoint: Any,
    device_map: Any = None,
    max_memory: Mapping[Any, Any] | None = None,
    no_split_module_classes: list[str] | None = None,
    offload_folder: Any = None,
    offload_buffers: bool = False,
    dtype: Any = None,
    offload_state_dict: bool | None = None,
    skip_keys: Any = None,
    preload_module_classes: list[str] | None = None,
    force_hooks: bool = False,
    strict: bool = False,
    full_state_dict: bool = True,
    broadcast_from_rank0: bool = False,
) -> nn.Module:
    """Weights on disk are read from the checkpoint itself, so nothing is copied to `offload_folder`."""
    if device_map is None:
        load_checkpoint_in_model(model, checkpoint, dtype=dtype, strict=strict)
        return model
    if isinstance(device_map, str):
        if device_map not in planning.STRATEGIES:
            raise InvalidValueError(f"device_map is {device_map!r}, but must be a map or one of {planning.STRATEGIES}.")
        if device_map != "sequential":
            spares_first = device_map == "balanced_low_0"
            max_memory = get_balanced_memory(model, max_memory, no_split_module_classes, dtype, low_zero=spares_first)
        device_map = infer_auto_device_map(model, max_memory, no_split_module_classes, dtype)
    options = {"offload_buffers": offload_buffers, "dtype": dtype, "skip_keys": skip_keys, "force_hooks": force_hooks}
    _remove_descriptions(model)
    places = _places(model, device_map)
    dispatching.load_checkpoint_and_dispatch(
        model, checkpoint, places, None, None, offload_folder, strict=strict, **options
    )
    return _describe(model, dict(device_map), None, skip_keys, force_hooks)


def attach_layerwise_casting_hooks(
    module: nn.Module,
    storage_dtype: torch.dtype,
    compute_dtype: torch.dtype,
    skip_modules_pattern: Any = None,
    skip_modules_classes: Any = None,
    non_blocking: bool = False,
) -> None:
    patterns = [skip_modules_pattern] if isinstance(skip_modules_pattern, str) else skip_modules_pattern or ()
    skipped: set[nn.Module] = set()
    for path, each in module.named_modules():
        if isinstance(each, skip_modules_classes or ()) or any(re.search(pattern, path) for pattern in patterns):
            skipped.update(each.modules())
        if isinstance(each, _CAST) and each not in skipped:
            hooks.add_hook_to_module(each, hooks.LayerwiseCastingHook(storage_dtype, compute_dtype, non_blocking), True)


def _offload(model: nn.Module, place: str, device: Any, state_dict: Any, folder: Any, buffers: bool) -> nn.Module:
    device = dispatching.or_own(device, model)
    dispatch_model(model, {"": place}, device, state_dict, folder, None, buffers, force_hooks=True)
    del vars(model)["hf_device_map"]  # diffusers would take it for a model that was placed by a map
    return model


def _places(model: nn.Module, device_map: Mapping[str, Any]) -> dict[str, Any]:
    """Without paths that the model lacks. What the map leaves out stays where it is."""
    known = layers.paths_in(model)
    places = layers.DeviceMap({path: device for path, device in device_map.items() if path in known})
    places.host_budget = getattr(device_map, "host_budget", None)
    for name, tensor in layers.every_tensor(model):
        if layers.device_of(name, places) is None:
            places[name] = "cpu" if tensor.is_meta else str(tensor.device)
    return places


def _written_to(folder: Any, model: nn.Module, places: Mapping[str, Any]) -> dict[str, Any]:
    """The weights for the disk that are not there yet, mapped from the files that they are now put in."""
    state = {
        name: tensor
        for name, tensor in model.state_dict().items()
        if layers.device_of(name, places) == "disk" and isinstance(tensor, torch.Tensor)
        if not (tensor.is_meta or mapped.pages_of(tensor))
    }
    offload.offload_state_dict(folder, state)
    written = offload.OffloadedWeightsLoader(save_folder=folder)
    return {name: written[name] for name in state}


def _remove_descriptions(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(vars(module).get("_hf_hook"), hooks.DispatchedHook):
            hooks.remove_hook_from_module(module)


def _describe(model: nn.Module, device_map: dict[str, Any], main: Any, skip_keys: Any, is_forced: bool) -> nn.Module:
    """Leave the attributes that transformers, PEFT and diffusers read."""
    vars(model)["hf_device_map"] = device_map
    places = {path: memory.name_device(device, "device_map") for path, device in device_map.items()}
    if not (is_forced or len(set(places.values())) > 1 or "disk" in places.values()):
        return model
    main = next((each for each in places.values() if each not in planning.ON_HOST), "cpu") if main is None else main
    for path, module in model.named_modules():
        place, has_own = layers.device_of(path, places), bool(layers.every_tensor(module, recurse=False))
        if has_own or path in places or module is model or "_hf_hook" in vars(module):
            offloads = has_own and (place == "disk" or (place == "cpu" and (main != "cpu" or is_forced)))
            device = main if place is None or place in planning.ON_HOST else place
            hook = hooks.DispatchedHook(device, offloads, module is model, skip_keys=skip_keys)
            hooks.add_hook_to_module(module, hook, append=True)
    return model
