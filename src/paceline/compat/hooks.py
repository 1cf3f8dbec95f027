"""Hooks around a module's forward. Dispatching does not depend on them: it only leaves a `DispatchedHook` to read."""

import functools
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from paceline.bigmodel import installing, memory
from paceline.bigmodel.crossing import move
from paceline.compat.utils.modeling import named_module_tensors, set_module_tensor_to_device
from paceline.compat.utils.offload import PrefixedDataset
from paceline.compat.utils.operations import find_device
from paceline.config import kinds
from paceline.tensors.patch import ForwardPatch


class ModelHook:
    no_grad = False

    def init_hook(self, module: nn.Module) -> nn.Module:
        return module

    def pre_forward(self, module: nn.Module, *args: Any, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        return args, kwargs

    def post_forward(self, module: nn.Module, output: Any) -> Any:
        return output

    def detach_hook(self, module: nn.Module) -> nn.Module:
        return module


class SequentialHook(ModelHook):
    def __init__(self, *hooks: ModelHook) -> None:
        self.hooks = hooks

    def init_hook(self, module: nn.Module) -> nn.Module:
        return functools.reduce(lambda module, hook: hook.init_hook(module), self.hooks, module)

    def pre_forward(self, module: nn.Module, *args: Any, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        for hook in self.hooks:
            args, kwargs = hook.pre_forward(module, *args, **kwargs)
        return args, kwargs

    def post_forward(self, module: nn.Module, output: Any) -> Any:
        return functools.reduce(lambda output, hook: hook.post_forward(module, output), self.hooks, output)

    def detach_hook(self, module: nn.Module) -> nn.Module:
        return functools.reduce(lambda module, hook: hook.detach_hook(module), self.hooks, module)


class AlignDevicesHook(ModelHook):
    """Moves inputs to the device. With `offload`, the weights are on the meta device between forwards."""

    def __init__(
        self,
        execution_device: Any = None,
        offload: bool = False,
        io_same_device: bool = False,
        weights_map: Any = None,
        offload_buffers: bool = False,
        place_submodules: bool = False,
        skip_keys: Any = None,
        tied_params_map: Any = None,
    ) -> None:
        self.execution_device, self.offload, self.io_same_device = execution_device, offload, io_same_device
        self.weights_map, self.offload_buffers, self.place_submodules = weights_map, offload_buffers, place_submodules
        self.skip_keys, self.tied_params_map = skip_keys, tied_params_map
        self.input_device: torch.device | None = None

    def init_hook(self, module: nn.Module) -> nn.Module:
        offloaded = self._offloaded(module)
        if self.offload:
            self.original_devices = {name: each.device for name, each in offloaded.items()}
            if self.weights_map is None:
                self.weights_map = {name: each.detach().cpu() for name, each in offloaded.items()}
        for name, _ in list(named_module_tensors(module, recurse=self.place_submodules)):
            if (device := "meta" if name in offloaded else self.execution_device) is not None:
                set_module_tensor_to_device(module, name, device)
        return module

    def pre_forward(self, module: nn.Module, *args: Any, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        if self.io_same_device:
            self.input_device = find_device([args, kwargs])
        for name in self._offloaded(module):
            device = "cpu" if self.execution_device is None else self.execution_device
            set_module_tensor_to_device(module, name, device, self.weights_map[name])
        return self._moved(args, self.execution_device), self._moved(kwargs, self.execution_device)

    def post_forward(self, module: nn.Module, output: Any) -> Any:
        for name in self._offloaded(module):
            set_module_tensor_to_device(module, name, "meta")
        return self._moved(output, self.input_device if self.io_same_device else None)

    def detach_hook(self, module: nn.Module) -> nn.Module:
        for name, device in self.original_devices.items() if self.offload else ():
            if device.type != "meta":
                set_module_tensor_to_device(module, name, device, self.weights_map[name])
        return module

    def _offloaded(self, module: nn.Module) -> dict[str, Tensor]:
        tensors = named_module_tensors(module, self.offload_buffers, self.place_submodules, remove_non_persistent=True)
        return dict(tensors) if self.offload else {}

    def _moved(self, value: Any, device: Any) -> Any:
        return value if device is None else move(value, device, kinds.NAMES.read(self.skip_keys or (), "skip_keys"))


class DispatchedHook(AlignDevicesHook):
    """Describes a module whose weights have their values at all times, wherever they are kept."""

    def init_hook(self, module: nn.Module) -> nn.Module:
        self.weights_map = _Live(module) if self.offload else None
        self.original_devices = dict.fromkeys(self.weights_map or (), torch.device("cpu"))
        return module

    def pre_forward(self, module: nn.Module, *args: Any, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        if self.io_same_device:
            self.input_device = find_device([args, kwargs])
        return args, kwargs

    def post_forward(self, module: nn.Module, output: Any) -> Any:
        return self._moved(output, self.input_device) if self.io_same_device else output

    def detach_hook(self, module: nn.Module) -> nn.Module:
        installing.withdraw(module, moves=self.offload)
        return module


class CpuOffload(ModelHook):
    """The whole model goes to the device when it is called, and the one before it leaves."""

    def __init__(self, execution_device: Any = None, prev_module_hook: "UserCpuOffloadHook | None" = None) -> None:
        self.execution_device, self.prev_module_hook = memory.execution_device(execution_device), prev_module_hook

    def init_hook(self, module: nn.Module) -> nn.Module:
        return _move_whole(module, torch.device("cpu"))

    def pre_forward(self, module: nn.Module, *args: Any, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        if self.prev_module_hook is not None:
            self.prev_module_hook.offload()
        _move_whole(module, self.execution_device)
        return move((args, kwargs), self.execution_device, ())  # type: ignore[no-any-return]


class UserCpuOffloadHook:
    def __init__(self, model: nn.Module, hook: ModelHook) -> None:
        self.model, self.hook = model, hook

    def offload(self) -> None:
        self.hook.init_hook(self.model)

    def remove(self) -> None:
        remove_hook_from_module(self.model)


class LayerwiseCastingHook(ModelHook):
    def __init__(self, storage_dtype: torch.dtype, compute_dtype: torch.dtype, non_blocking: bool) -> None:
        self.storage_dtype, self.compute_dtype, self.non_blocking = storage_dtype, compute_dtype, non_blocking

    def init_hook(self, module: nn.Module) -> nn.Module:
        return module.to(dtype=self.storage_dtype, non_blocking=self.non_blocking)

    def pre_forward(self, module: nn.Module, *args: Any, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        module.to(dtype=self.compute_dtype, non_blocking=self.non_blocking)
        return args, kwargs

    def post_forward(self, module: nn.Module, output: Any) -> Any:
        self.init_hook(module)
        return output


def add_hook_to_module(module: nn.Module, hook: ModelHook, append: bool = False) -> nn.Module:
    earlier = vars(module).get("_hf_hook") if append else None
    if "_old_forward" not in vars(module):
        _Hooked(module)
    module = hook.init_hook(module)
    vars(module)["_hf_hook"] = SequentialHook(earlier, hook) if isinstance(earlier, ModelHook) else hook
    return module


def remove_hook_from_module(module: nn.Module, recurse: bool = False) -> nn.Module:
    for each in module.modules() if recurse else [module]:
        if isinstance(hook := vars(each).pop("_hf_hook", None), ModelHook):
            hook.detach_hook(each)
        _Hooked.remove_from_own(each)
        vars(each).pop("_old_forward", None)
    return module


def remove_hook_from_submodules(module: nn.Module) -> None:
    remove_hook_from_module(module, recurse=True)


def attach_execution_device_hook(
    module: nn.Module,
    execution_device: Any,
    skip_keys: Any = None,
    preload_module_classes: list[str] | None = None,
    tied_params_map: Any = None,
) -> None:
    if "_hf_hook" not in vars(module) and module.state_dict():
        add_hook_to_module(module, AlignDevicesHook(execution_device, skip_keys=skip_keys))
    for child in () if type(module).__name__ in (preload_module_classes or ()) else module.children():
        attach_execution_device_hook(child, execution_device, skip_keys, preload_module_classes)


def attach_align_device_hook(
    module: nn.Module,
    execution_device: Any = None,
    offload: bool = False,
    weights_map: Any = None,
    offload_buffers: bool = False,
    module_name: str = "",
    skip_keys: Any = None,
    preload_module_classes: list[str] | None = None,
    tied_params_map: Any = None,
) -> None:
    is_whole = offload and type(module).__name__ in (preload_module_classes or ())
    prefix = module_name and f"{module_name}."
    if is_whole or next(named_module_tensors(module), None):
        own = None if weights_map is None else PrefixedDataset(weights_map, prefix)
        hook = AlignDevicesHook(execution_device, offload, False, own, offload_buffers, is_whole, skip_keys)
        add_hook_to_module(module, hook, append=True)
    for name, child in () if is_whole else module.named_children():
        options = weights_map, offload_buffers, prefix + name, skip_keys, preload_module_classes
        attach_align_device_hook(child, execution_device, offload, *options)


def attach_align_device_hook_on_blocks(
    module: nn.Module,
    execution_device: Any = None,
    offload: Any = False,
    weights_map: Any = None,
    offload_buffers: bool = False,
    module_name: str = "",
    skip_keys: Any = None,
    preload_module_classes: list[str] | None = None,
    tied_params_map: Any = None,
) -> None:
    """`execution_device` and `offload` are each one value, or a value for each block's path."""
    paths = next((each for each in (execution_device, offload) if isinstance(each, Mapping)), [module_name])
    for path, block in module.named_modules(prefix=module_name):
        if path not in paths:
            continue
        device, offloads = (
            each.get(path) if isinstance(each, Mapping) else each for each in (execution_device, offload)
        )
        if offloads:
            options = weights_map, offload_buffers, path, skip_keys, preload_module_classes
            attach_align_device_hook(block, device, True, *options)
        else:
            add_hook_to_module(block, AlignDevicesHook(device, place_submodules=True, skip_keys=skip_keys))
        attach_execution_device_hook(block, device, skip_keys, preload_module_classes)
    if not module_name:
        add_hook_to_module(module, AlignDevicesHook(io_same_device=True, skip_keys=skip_keys), append=True)


class _Hooked(ForwardPatch):
    """transformers replaces `_old_forward`, so that is read at each call."""

    @property
    def inner(self) -> Any:
        return vars(self.module)["_old_forward"]

    @inner.setter
    def inner(self, forward: Any) -> None:
        vars(self.module)["_old_forward"] = forward

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module = self.module
        hook = vars(module)["_hf_hook"]
        args, kwargs = hook.pre_forward(module, *args, **kwargs)
        with torch.no_grad() if hook.no_grad else nullcontext():
            output = self.inner(*args, **kwargs)
        return hook.post_forward(module, output)

    def __reduce__(self) -> tuple[Any, ...]:
        return object.__new__, (_Hooked,), {"module": self.module}


class _Live(Mapping[str, Tensor]):
    def __init__(self, module: nn.Module) -> None:
        self._module = module

    def __getitem__(self, name: str) -> Tensor:
        return self._module.state_dict()[name]  # type: ignore[no-any-return]

    def __iter__(self) -> Any:
        return (name for name, _ in named_module_tensors(self._module, remove_non_persistent=True))

    def __len__(self) -> int:
        return sum(1 for _ in self)


def _move_whole(module: nn.Module, device: torch.device) -> nn.Module:
    if next(module.parameters(), torch.empty(0, device="meta")).device != device:
        with torch.inference_mode(False):  # or its weights could never be trained again
            module.to(device)
    return module
