"""A model as the planner sees it, and device maps."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from paceline.bigmodel import memory, planning, quantising
from paceline.bigmodel.planning import Device, Layer, lineage
from paceline.config import kinds
from paceline.config.errors import PacelineError, some_of, suggest
from paceline.parallel.blocks import find_blocks
from paceline.tensors.weights import tie_key

SMALL_BYTES = 64 * 1024
"""A tensor below this is not worth mapping or streaming."""


class DeviceMap(dict[str, Device]):
    """It remembers what its plan assumed, so that streaming keeps within the budgets."""

    host_budget: int | None = None
    main_device: Device | None = None


def infer_auto_device_map(
    model: nn.Module,
    max_memory: Mapping[Any, int | str] | None = None,
    no_split_module_classes: Sequence[str] | None = None,
    dtype: str | torch.dtype | None = None,
    special_dtypes: Mapping[str, str | torch.dtype] | None = None,
    verbose: bool = False,
    clean_result: bool = True,
    offload_buffers: bool = False,
    fallback_allocation: bool = False,
    *,
    strategy: str = "sequential",
    activation_memory: int | str | None = None,
    quantization: str | None = None,
) -> dict[str, Device]:
    """A device for each part of the model: GPUs first, then "cpu", then "disk". The model may be empty."""
    require_model(model)
    strategy = kinds.one_of(*planning.STRATEGIES).read(strategy, "The strategy")
    budgets = memory.for_weights(memory.read_budgets(max_memory), activation_memory)
    usual, special = read_dtype(dtype), {name: read_dtype(each) for name, each in (special_dtypes or {}).items()}
    special = dict.fromkeys(kept_in_fp32(model, usual), torch.float32) | special
    quantised, stays = quantising.choose(model, quantization), staying(model, offload_buffers)

    def size_of(name: str, tensor: Tensor) -> int:
        if name in quantised:
            return quantising.size_of(tensor, str(quantization))
        return tensor.numel() * (special.get(name) or (tensor.is_floating_point() and usual) or tensor.dtype).itemsize

    layers = as_layers(model, set(_kept_whole(model, no_split_module_classes)), size_of, stays)
    chosen = planning.plan(layers, budgets, strategy, fallback_allocation)
    for layer in layers if verbose else ():
        print(f"{layer.path}: {kinds.show_bytes(layer.size)} on {chosen[layer.path]}")
    device_map = DeviceMap(planning.shorten(chosen) if clean_result else chosen)
    device_map.host_budget, device_map.main_device = budgets.get("cpu", 0), planning.computing_devices(budgets)[0]
    return device_map


def as_layers(
    model: nn.Module, whole: set[nn.Module], size_of: Callable[[str, Tensor], int], stays: Collection[str] = ()
) -> list[Layer]:
    return [
        Layer(
            path,
            {tie_key(tensor): size_of(name, tensor) for name, tensor in tensors},
            sum({tie_key(tensor): size_of(name, tensor) for name, tensor in tensors if name in stays}.values()),
        )
        for path, tensors in _layers(model, "", whole)
    ]


def read_device_map(model: nn.Module, device_map: Any) -> dict[str, Device]:
    """Checked to cover the model."""
    if not isinstance(device_map, Mapping):
        raise PacelineError(f"device_map is {device_map!r}, but must map the paths of modules to devices.")
    known = paths_in(model)
    for path in (each for each in device_map if each not in known):
        raise PacelineError(f"device_map names {path!r}, which is not in the model.{suggest(str(path), known)}")
    if lacking := [name for name in model.state_dict() if name in known and not device_map.keys() & lineage(name)]:
        raise PacelineError(f"device_map has no device for {some_of(lacking)}.")
    return {path: memory.name_device(device, "device_map") for path, device in device_map.items()}


def device_of(path: str, device_map: Mapping[str, Device]) -> Device | None:
    return next((device_map[each] for each in reversed(lineage(path)) if each in device_map), None)


def every_tensor(module: nn.Module, prefix: str = "", recurse: bool = True) -> list[tuple[str, Tensor]]:
    """Parameters and buffers, under each of their names."""
    return [*module.named_parameters(prefix, recurse, False), *module.named_buffers(prefix, recurse, False)]


def paths_in(model: nn.Module) -> set[str]:
    """All that a device map may name."""
    return {name for name, _ in (*every_tensor(model), *model.named_modules(remove_duplicate=False))}


def staying(model: nn.Module, offload_buffers: bool) -> set[str]:
    """The tensors that are on the device that computes, even if their module is offloaded."""
    saved = model.state_dict().keys() if offload_buffers else set()
    return {
        name
        for name, tensor in every_tensor(model)
        if tensor.nbytes < SMALL_BYTES or not (isinstance(tensor, nn.Parameter) or name in saved)
    }


def kept_in_fp32(model: nn.Module, dtype: torch.dtype | None) -> set[str]:
    """Those that a transformers model says would overflow in `dtype`."""
    lists = {torch.float16: ("", "_strict"), torch.bfloat16: ("_strict",)}.get(dtype, ())  # type: ignore[arg-type]
    parts = [part for ending in lists for part in getattr(model, f"_keep_in_fp32_modules{ending}", None) or ()]
    return {name for name, _ in every_tensor(model) if any(f".{part}." in f".{name}." for part in parts)}


def read_dtype(value: Any) -> torch.dtype | None:
    dtype = getattr(torch, kinds.word(value).removeprefix("torch."), None)
    if value is not None and not isinstance(dtype, torch.dtype):
        raise PacelineError(f"The dtype {value!r} is none of torch's, such as 'bfloat16'.")
    return dtype


def require_model(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise PacelineError(f"The model must be an nn.Module, but is a {type(model).__name__}.")


def _kept_whole(model: nn.Module, classes: Any) -> list[nn.Module]:
    if classes is None:
        return list(find_blocks(model, ()).values())
    names = kinds.NAMES.read(classes, "no_split_module_classes")
    known = {type(each).__name__ for each in model.modules()}
    if names and known.isdisjoint(names):
        raise PacelineError(f"no_split_module_classes names no class in the model.{suggest(names[0], known)}")
    return [each for each in model.modules() if type(each).__name__ in names]


def _layers(module: nn.Module, path: str, whole: set[nn.Module]) -> Iterator[tuple[str, list[tuple[str, Tensor]]]]:
    children = [(name, each) for name, each in module.named_modules(remove_duplicate=False) if name and "." not in name]
    if module in whole or not children:
        yield path, every_tensor(module, path)
        return
    yield from ((name, [(name, tensor)]) for name, tensor in every_tensor(module, path, recurse=False))
    for name, child in children:
        yield from _layers(child, f"{path}.{name}".lstrip("."), whole)
