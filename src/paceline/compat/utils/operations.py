"""Collectives and conversions over nested tensors. Collectives are over all processes, and keep any padding."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from paceline.compat.utils.dataclasses import TensorInformation
from paceline.config import kinds
from paceline.config.errors import InvalidValueError, PacelineError
from paceline.data.loops import Loops
from paceline.data.turns import joining
from paceline.runtime import collectives
from paceline.runtime.parcels import exchange_values
from paceline.runtime.team import Team
from paceline.tensors import nested

DistributedOperationException = PacelineError


class CannotPadNestedTensorWarning(UserWarning):
    pass


def is_torch_tensor(tensor: Any) -> bool:
    return isinstance(tensor, Tensor)


def is_tensor_information(tensor_info: Any) -> bool:
    return isinstance(tensor_info, TensorInformation)


def is_namedtuple(data: Any) -> bool:
    return isinstance(data, tuple) and hasattr(data, "_fields")


def honor_type(obj: Any, generator: Iterable[Any]) -> Any:
    return nested.rebuild(obj, dict(enumerate(generator)))


def recursively_apply(
    func: Callable[..., Any],
    data: Any,
    *args: Any,
    test_type: Callable[[Any], bool] = is_torch_tensor,
    error_on_other_type: bool = False,
    **kwargs: Any,
) -> Any:
    def apply(value: Any) -> Any:
        if isinstance(value, list | tuple | Mapping):
            return nested.rebuild(value, {key: apply(item) for key, item in (nested.children(value) or {}).items()})
        if test_type(value):
            return func(value, *args, **kwargs)
        if error_on_other_type:
            raise TypeError(f"{getattr(func, '__name__', func)} cannot take a {type(value).__name__}.")
        return value

    return apply(data)


def send_to_device(tensor: Any, device: Any, non_blocking: bool = False, skip_keys: Any = None) -> Any:
    if isinstance(tensor, Tensor):
        return tensor.to(device, non_blocking=non_blocking)
    if hasattr(tensor, "to") and not isinstance(tensor, type):
        return tensor.to(device)
    skipped = kinds.NAMES.read(skip_keys or (), "skip_keys")
    items = nested.children(tensor) if isinstance(tensor, list | tuple | Mapping) else None
    moved = {
        k: v if k in skipped else send_to_device(v, device, non_blocking, skipped) for k, v in (items or {}).items()
    }
    return tensor if items is None else nested.rebuild(tensor, moved)


def get_data_structure(data: Any) -> Any:
    return nested.map_tensors(lambda each: TensorInformation(each.shape, each.dtype), data)


def get_shape(data: Any) -> Any:
    return nested.map_tensors(lambda each: list(each.shape), data)


def initialize_tensors(data_structure: Any) -> Any:
    empty = lambda each: torch.empty(each.shape, dtype=each.dtype)  # noqa: E731
    return recursively_apply(empty, data_structure, test_type=is_tensor_information)


def ignorant_find_batch_size(data: Any) -> int | None:
    return next((len(each) for each in nested.tensors(data) if each.dim()), None)


def find_batch_size(data: Any) -> int:
    if (size := ignorant_find_batch_size(data)) is None:
        raise InvalidValueError(f"A {type(data).__name__} without a tensor has no batch size.")
    return size


def find_device(data: Any) -> torch.device | None:
    return next((each.device for each in nested.tensors(data)), None)


def listify(data: Any) -> Any:
    return nested.map_tensors(Tensor.tolist, data)


def slice_tensors(
    data: Any, tensor_slice: Any, process_index: int | None = None, num_processes: int | None = None
) -> Any:
    return nested.map_tensors(lambda each: each[tensor_slice], data)


def concatenate(data: Any, dim: int = 0) -> Any:
    if (items := nested.children(data[0])) is None:
        return torch.cat(list(data), dim)
    return nested.rebuild(data[0], {key: concatenate([each[key] for each in data], dim) for key in items})


def pad_input_tensors(tensor: Any, batch_size: int, num_processes: int, dim: int = 0) -> Any:
    """With zeros, until the processes divide the batch."""

    def pad(each: Tensor) -> Tensor:
        shape = [-batch_size % num_processes if at == dim else size for at, size in enumerate(each.shape)]
        return torch.cat([each, each.new_zeros(shape)], dim)

    return nested.map_tensors(pad, tensor)


def convert_to_fp32(tensor: Any) -> Any:
    return nested.map_tensors(
        lambda each: each.float() if each.dtype in (torch.float16, torch.bfloat16) else each, tensor
    )


def convert_outputs_to_fp32(model_forward: Callable[..., Any]) -> Callable[..., Any]:
    return functools.wraps(model_forward)(lambda *args, **kwargs: convert_to_fp32(model_forward(*args, **kwargs)))


def gather(tensor: Any) -> Any:
    """First dimensions may differ."""
    return gather_among(_world(), tensor)


def gather_among(team: Team, tensor: Any) -> Any:
    return joining.gather_tensors(team, _loops() if team is _world() else None, tensor)


def gather_object(object: Any) -> Any:
    """The items of every process's list, in one. Anything else gives one item for each process."""
    return joining.gather_objects(_world(), _loops(), object)


def reduce(tensor: Any, reduction: str = "mean", scale: float = 1.0) -> Any:
    """A gradient flows to this process's own value."""
    team = _world()
    total = collectives.reduce(team, tensor, "sum" if reduction == "none" else reduction, 1, lambda: True)
    own: Iterator[Tensor] = nested.tensors(tensor)

    def attach(reduced: Tensor) -> Tensor:
        part = next(own) / (team.size if reduction == "mean" else 1)
        return reduced + (part - part.detach()) if part.requires_grad else reduced

    return nested.map_tensors(attach, total) if team.size > 1 else nested.map_tensors(Tensor.clone, tensor)


def pad_across_processes(tensor: Any, dim: int = 0, pad_index: int = 0, pad_first: bool = False) -> Any:
    return collectives.pad(_world(), tensor, dim, pad_index, pad_first)


def broadcast(tensor: Any, from_process: int = 0) -> Any:
    return collectives.broadcast(_world(), tensor, from_process)


def copy_tensor_to_devices(tensor: Tensor | None = None) -> Tensor | None:
    """From the one process that has it."""
    return next(
        (each for each in exchange_values(_world(), "copy_tensor_to_devices", lambda: tensor) if each is not None), None
    )


def broadcast_object_list(object_list: list[Any], from_process: int = 0) -> list[Any]:
    team = _world()
    object_list[:] = collectives.broadcast(team, object_list if team.rank == from_process else None, from_process)
    return object_list


def GatheredParameters(
    params: Any, modifier_rank: int | None = None, fwd_module: Any = None, enabled: bool = True
) -> AbstractContextManager[Any]:
    params = [params] if isinstance(params, Tensor) else list(params)
    if not any(hasattr(each, "ds_id") for each in params):
        return nullcontext()
    return import_module("deepspeed").zero.GatheredParameters(params, modifier_rank, fwd_module, enabled)  # type: ignore[no-any-return]


def _world() -> Team:
    from paceline.compat.state import PartialState

    return PartialState()._world


def _loops() -> Loops:
    from paceline.compat.state import PartialState

    return PartialState()._loops
