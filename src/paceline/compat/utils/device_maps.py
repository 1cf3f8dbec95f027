"""Sizes of modules, budgets of devices, and the maps that follow from them."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from paceline.bigmodel import layers, memory, planning
from paceline.compat.utils.enums import CustomDtype
from paceline.config import kinds
from paceline.config.errors import InvalidValueError, PacelineError, some_of

_CUSTOM_BYTES = {CustomDtype.FP8: 1, CustomDtype.INT4: 1 / 2, CustomDtype.INT2: 1 / 4, torch.bool: 1 / 8}


def convert_file_size_to_int(size: int | str) -> int:
    """A unit such as "Gb", with a small b, counts bits."""
    if not isinstance(size, str) or re.fullmatch(r"0+[a-zA-Z]*", size):
        return 0 if isinstance(size, str) else int(size)
    try:
        return int(kinds.BYTES.read(size, "The size")) // (8 if re.search("[kmgtKMGT]b$", size) else 1)
    except PacelineError as error:
        raise InvalidValueError(str(error)) from None


def dtype_byte_size(dtype: Any) -> float:
    return _CUSTOM_BYTES.get(dtype) or layers.read_dtype(dtype).itemsize  # type: ignore[union-attr]


def compute_module_sizes(
    model: nn.Module, dtype: Any = None, special_dtypes: Any = None, buffers_only: bool = False
) -> dict[str, Any]:
    """The bytes under each path. A tied tensor counts under its first name."""
    sizes: dict[str, Any] = defaultdict(int)
    size_of = _sizer(dtype, special_dtypes)
    for name, tensor in [*([] if buffers_only else model.named_parameters()), *model.named_buffers()]:
        for path in planning.lineage(name):
            sizes[path] += size_of(name, tensor)
    return sizes


def compute_module_total_buffer_size(model: nn.Module, dtype: Any = None, special_dtypes: Any = None) -> Any:
    return compute_module_sizes(model, dtype, special_dtypes, buffers_only=True)[""]


def get_max_layer_size(
    modules: Iterable[tuple[str, Any]], module_sizes: Mapping[str, int], no_split_module_classes: Any
) -> tuple[int, list[str]]:
    def parts(path: str, module: Any) -> Iterable[str]:
        children = list(module.named_children()) if isinstance(module, nn.Module) else []
        if not children or type(module).__name__ in no_split_module_classes:
            return [path]
        return (each for name, child in children for each in parts(f"{path}.{name}", child))

    sizes = {each: module_sizes[each] for path, module in modules for each in parts(path, module)}
    largest = max(sizes.values(), default=0)
    return largest, [path for path, size in sizes.items() if size == largest]


def calculate_maximum_sizes(model: nn.Module) -> tuple[int, tuple[int, list[str]]]:
    sizes, parts = compute_module_sizes(model), [*layers.every_tensor(model, recurse=False), *model.named_children()]
    return sizes[""], get_max_layer_size(parts, sizes, getattr(model, "_no_split_modules", None) or ())


def get_max_memory(max_memory: Mapping[Any, Any] | None = None) -> dict[Any, int]:
    """The sizes in `max_memory` are turned into bytes in place, which transformers relies on."""
    if isinstance(max_memory, dict):
        max_memory.update({device: convert_file_size_to_int(size) for device, size in max_memory.items()})
    return memory.read_budgets(max_memory)


def get_balanced_memory(
    model: nn.Module,
    max_memory: Mapping[Any, Any] | None = None,
    no_split_module_classes: Any = None,
    dtype: Any = None,
    special_dtypes: Any = None,
    low_zero: bool = False,
) -> dict[Any, int]:
    budgets = get_max_memory(max_memory)
    if max_memory is None and planning.computing_devices(budgets) != ["cpu"]:
        budgets = memory.for_weights(budgets, None)
    return planning.balance(_layers(model, no_split_module_classes, dtype, special_dtypes), budgets, low_zero)


def infer_auto_device_map(
    model: nn.Module,
    max_memory: Mapping[Any, Any] | None = None,
    no_split_module_classes: Any = None,
    dtype: Any = None,
    special_dtypes: Any = None,
    verbose: bool = False,
    clean_result: bool = True,
    offload_buffers: bool = False,
    fallback_allocation: bool = False,
) -> dict[str, Any]:
    budgets, parts = get_max_memory(max_memory), _layers(model, no_split_module_classes, dtype, special_dtypes)
    chosen = planning.plan_as_accelerate(parts, budgets, fallback_allocation)
    for path, device in chosen.items() if verbose else ():
        print(f"{path}: {device}")
    device_map = layers.DeviceMap(planning.shorten(chosen) if clean_result else _by_children(chosen))
    device_map.host_budget = budgets.get("cpu")
    return device_map


def clean_device_map(device_map: dict[str, Any], module_name: str = "") -> dict[str, Any]:
    return planning.shorten(device_map)


def check_device_map(model: nn.Module, device_map: Mapping[str, Any]) -> None:
    if lacking := [name for name in model.state_dict() if layers.device_of(name, device_map) is None]:
        raise InvalidValueError(f"device_map has no device for {some_of(lacking)}.")


def _by_children(chosen: dict[str, Any]) -> dict[str, Any]:
    """Shortened, but never to the whole model."""
    groups: dict[str, dict[str, Any]] = defaultdict(dict)
    for path, device in chosen.items():
        groups[path.partition(".")[0]][path] = device
    return {path or child: at for child, group in groups.items() for path, at in planning.shorten(group).items()}


def _sizer(dtype: Any, special_dtypes: Any) -> Callable[[str, Tensor], Any]:
    def size_of(name: str, tensor: Tensor) -> Any:
        if name in (special_dtypes or ()):
            return tensor.numel() * dtype_byte_size(special_dtypes[name])
        own = dtype_byte_size(tensor.dtype)
        return tensor.numel() * (min(own, dtype_byte_size(dtype)) if dtype and tensor.is_floating_point() else own)

    return size_of


def _layers(model: nn.Module, kept_whole: Any, dtype: Any, special_dtypes: Any) -> list[planning.Layer]:
    names = kinds.NAMES.read(kept_whole or (), "no_split_module_classes")
    whole = {each for each in model.modules() if type(each).__name__ in names}
    return layers.as_layers(model, whole, _sizer(dtype, special_dtypes))
