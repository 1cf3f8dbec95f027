"""A model's tensors: finding, placing and loading them."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from paceline.bigmodel import layers, memory
from paceline.bigmodel.stored import Stored
from paceline.compat.state import AcceleratorState, PartialState
from paceline.compat.utils.device_maps import (
    calculate_maximum_sizes,
    check_device_map,
    clean_device_map,
    compute_module_sizes,
    compute_module_total_buffer_size,
    convert_file_size_to_int,
    dtype_byte_size,
    get_balanced_memory,
    get_max_layer_size,
    get_max_memory,
    infer_auto_device_map,
)
from paceline.compat.utils.offload import OffloadedWeightsLoader, offload_weight, save_offload_index
from paceline.compat.utils.other import extract_model_from_parallel
from paceline.config import internals
from paceline.config.errors import InvalidValueError
from paceline.config.sites import warn
from paceline.precision.autocast import Precision
from paceline.state.weights import load_weights
from paceline.tensors import sharded


def is_peft_model(model: nn.Module) -> bool:
    peft = sys.modules.get("peft")
    return peft is not None and isinstance(extract_model_from_parallel(model), peft.PeftModel)


def id_tensor_storage(tensor: Tensor) -> tuple[torch.device, int, int]:
    return tensor.device, tensor.untyped_storage().data_ptr(), tensor.untyped_storage().nbytes()


def named_module_tensors(
    module: nn.Module, include_buffers: bool = True, recurse: bool = False, remove_non_persistent: bool = False
) -> Iterator[tuple[str, Tensor]]:
    yield from module.named_parameters(recurse=recurse)
    left_out = get_non_persistent_buffers(module, recurse, fqns=True) if remove_non_persistent else ()
    yield from (each for each in module.named_buffers(recurse=recurse) if include_buffers and each[0] not in left_out)


def get_non_persistent_buffers(module: nn.Module, recurse: bool = False, fqns: bool = False) -> set[str]:
    return {
        f"{path}.{name}".lstrip(".") if fqns else name
        for path, part in (module.named_modules() if recurse else [("", module)])
        for name, _ in part.named_buffers(recurse=False)
        if name not in internals.saved_buffer_names(part)
    }


def set_module_tensor_to_device(
    module: nn.Module,
    tensor_name: str,
    device: Any,
    value: Any = None,
    dtype: Any = None,
    fp16_statistics: Any = None,
    tied_params_map: Any = None,
    non_blocking: bool = False,
    clear_cache: bool = True,
) -> None:
    """Put a new parameter or buffer in the place of the old one, whose dtype it takes unless one is given."""
    path, _, name = tensor_name.rpartition(".")
    owner, target = module.get_submodule(path), torch.device(device)
    old = dict(layers.every_tensor(owner, recurse=False)).get(name)
    if old is None:
        raise InvalidValueError(f"{type(module).__name__} has no parameter or buffer {tensor_name}.")
    if value is None and old.is_meta and target.type != "meta":
        raise InvalidValueError(f"{tensor_name} is on the meta device, so it needs a value to go to {device}.")
    source = old if value is None else torch.as_tensor(value)
    if source.shape != old.shape:
        raise InvalidValueError(f"{tensor_name} has the shape {tuple(old.shape)}, but the value {tuple(source.shape)}.")
    dtype = old.dtype if dtype is None else layers.read_dtype(dtype) if source.is_floating_point() else source.dtype
    if value is not None or (old.device, old.dtype) != (target, dtype):
        new = source.detach().to(target, dtype, non_blocking)
        setattr(owner, name, nn.Parameter(new, old.requires_grad) if isinstance(old, nn.Parameter) else new)


def find_tied_parameters(model: nn.Module, **kwargs: Any) -> list[list[str]]:
    names: dict[Tensor, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names.setdefault(parameter, []).append(name)
    return [sorted(each) for each in names.values() if len(each) > 1]


def check_tied_parameters_in_config(model: nn.Module) -> bool:
    return bool(getattr(getattr(model, "config", None), "tie_word_embeddings", False))


def check_tied_parameters_on_same_device(tied_params: list[list[str]], device_map: Mapping[str, Any]) -> None:
    for names in tied_params:
        if len(places := {layers.device_of(name, device_map) for name in names}) > 1:
            warn(f"{' and '.join(names)} are tied, but the map puts them on {places}.")


def retie_parameters(model: nn.Module, tied_params: list[list[str]]) -> None:
    for names in tied_params:
        for kept in [each for each in map(model.get_parameter, names) if not each.is_meta][:1]:
            for path, _, name in (each.rpartition(".") for each in names):
                setattr(model.get_submodule(path), name, kept)


def load_offloaded_weights(model: nn.Module, index: Any, offload_folder: Any) -> None:
    for name, tensor in OffloadedWeightsLoader(save_folder=offload_folder, index=index or {}).items():
        set_module_tensor_to_device(model, name, "cpu", tensor.clone())


def load_state_dict(checkpoint_file: Any, device_map: Mapping[str, Any] | None = None) -> dict[str, Tensor]:
    stored = Stored.of(checkpoint_file)
    return {name: stored.tensor(name).to(_device_for(name, device_map), copy=True) for name in stored.entries}


def load_checkpoint_in_model(
    model: nn.Module,
    checkpoint: Any,
    device_map: Mapping[str, Any] | None = None,
    offload_folder: Any = None,
    dtype: Any = None,
    offload_state_dict: bool = False,
    offload_buffers: bool = False,
    keep_in_fp32_modules: list[str] | None = None,
    offload_8bit_bnb: bool = False,
    strict: bool = False,
    full_state_dict: bool = True,
    broadcast_from_rank0: bool = False,
) -> None:
    """What the map puts on disk is written to `offload_folder`, and stays empty until `dispatch_model`."""
    if any(map(sharded.is_sharded, model.parameters())):
        load_weights(PartialState()._world, model, checkpoint)
        return
    if offload_folder is None and "disk" in (device_map or {}).values():
        raise InvalidValueError("device_map puts weights on disk, so it needs an offload_folder.")
    stored, tied = Stored.of(checkpoint), find_tied_parameters(model)
    live, buffers = dict(layers.every_tensor(model)), dict(model.named_buffers(remove_duplicate=False))
    stored.match(model, model.state_dict(), strict)
    index: dict[str, Any] = {}
    for name in stored.entries:
        value, is_wide = stored.tensor(name), any(f".{each}." in f".{name}." for each in keep_in_fp32_modules or ())
        wanted = torch.float32 if is_wide and dtype else layers.read_dtype(dtype) or live[name].dtype
        wanted = wanted if value.is_floating_point() else value.dtype
        if layers.device_of(name, device_map or {}) == "disk" and (offload_buffers or name not in buffers):
            offload_weight(value.to(wanted), name, offload_folder, index)
            set_module_tensor_to_device(model, name, "meta", dtype=wanted)
        elif device_map is None and not live[name].is_meta and wanted == live[name].dtype:
            live[name].detach().copy_(value)  # an optimizer may hold it
        else:
            set_module_tensor_to_device(model, name, _device_for(name, device_map), value.to(wanted, copy=True), wanted)
    save_offload_index(index, offload_folder)
    retie_parameters(model, tied)


def get_mixed_precision_context_manager(
    native_amp: bool = False, autocast_kwargs: Any = None
) -> AbstractContextManager[Any]:
    state = AcceleratorState()
    precision = Precision(state.mixed_precision if native_amp else "no", state.device)
    return precision.autocast(**autocast_kwargs.to_kwargs() if autocast_kwargs else {})


def get_grad_scaler(distributed_type: Any = None, **kwargs: Any) -> Any:
    return torch.amp.GradScaler(PartialState().device.type, **kwargs)


def has_offloaded_params(module: nn.Module) -> bool:
    return bool(getattr(vars(module).get("_hf_hook"), "offload", False))


@contextmanager
def align_module_device(module: nn.Module, execution_device: Any = None) -> Iterator[None]:
    """In this context the module's own weights have their values, and are on the device."""
    hook = vars(module)["_hf_hook"] if has_offloaded_params(module) else None
    if hook:
        hook.pre_forward(module)
    moved = {} if execution_device is None else dict(module.named_parameters(recurse=False))
    try:
        for name in moved:
            set_module_tensor_to_device(module, name, execution_device)
        yield
    finally:
        for name, parameter in moved.items():
            setattr(module, name, parameter)
        if hook:
            hook.post_forward(module, None)


def get_state_dict_offloaded_model(model: nn.Module) -> dict[str, Tensor]:
    state: dict[str, Tensor] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        with align_module_device(module):
            own = {name: each for name, each in module.state_dict().items() if "." not in name}
            state |= {f"{path}.{name}".lstrip("."): each.cpu() for name, each in own.items()}
    return state


def get_state_dict_from_offload(
    module: nn.Module, module_name: str, state_dict: dict[str, Any], device_to_put_offload: Any = "cpu"
) -> dict[str, Any]:
    """Fill in the entries of the module that has the tensor named `module_name`."""
    prefix = module_name.rpartition(".")[0]
    own = {f"{prefix}.{name}": each for name, each in get_state_dict_offloaded_model(module).items()}
    state_dict.update({name: own[name].to(device_to_put_offload) for name in own.keys() & state_dict})
    return state_dict


def _device_for(name: str, device_map: Mapping[str, Any] | None) -> torch.device:
    place = layers.device_of(name, device_map or {})
    return memory.execution_device("cpu" if place in (None, "disk") else place)
