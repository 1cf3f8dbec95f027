"""Giving each of a model's tensors its values and its place."""

import platform
from collections.abc import Callable, Hashable, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from paceline.bigmodel import memory, quantising
from paceline.bigmodel.layers import device_of, every_tensor
from paceline.bigmodel.planning import Device
from paceline.bigmodel.spilling import Spill
from paceline.bigmodel.streaming import Streamed
from paceline.config.errors import PacelineError, some_of
from paceline.parallel import empty
from paceline.runtime.progress import showing_progress
from paceline.tensors import mapped
from paceline.tensors.weights import tie_key
from paceline.tuning.allocator import return_freed_memory

SMALL_BYTES = 64 * 1024
"""A tensor below this is not worth mapping or streaming."""

_WORTH_RETURNING = 2**20
_TAKES_ANY_ADDRESS = platform.machine().lower() in ("x86_64", "amd64")  # older files do not align their tensors


@dataclass
class Weight:
    """A tensor of the model, under all of its names."""

    names: list[str] = field(default_factory=list)
    tensors: dict[int, Tensor] = field(default_factory=dict)
    """Several objects may share its memory."""
    place: Device = "cpu"
    """As in a device map, or "main" for the device that offloaded weights are used on."""

    @property
    def tensor(self) -> Tensor:
        return next(iter(self.tensors.values()))

    def assign(self, value: Tensor) -> None:
        for tensor in self.tensors.values():
            empty.take_values(tensor, value)


@dataclass
class Placer:
    main: torch.device
    """Where weights that are on the host are used."""
    streams: bool
    folder: Any
    dtype: torch.dtype | None = None
    quantization: str | None = None
    may_stay_mapped: Callable[[str], bool] = lambda _: True
    """For a weight whose place is memory."""
    _taken: set[int] = field(default_factory=set)

    def find(self, model: nn.Module, device_map: Mapping[str, Device], offload_buffers: bool) -> list[Weight]:
        """Tied weights go to the first of their places, with any accelerator before the host."""
        weights: dict[Hashable, Weight] = {}
        for name, tensor in every_tensor(model):
            weight = weights.setdefault(tie_key(_on_host(tensor)), Weight())
            weight.names.append(name)
            weight.tensors[id(tensor)] = tensor
        saved = model.state_dict().keys() if offload_buffers else set()
        for weight in weights.values():
            places = [each for name in weight.names if (each := device_of(name, device_map)) is not None] or ["cpu"]
            weight.place = min(places, key=lambda each: (each == "disk", each == "cpu"))
            stays = not isinstance(weight.tensor, nn.Parameter) and weight.names[0] not in saved
            if weight.place in ("cpu", "disk") and (stays or weight.tensor.nbytes < SMALL_BYTES):
                weight.place = "main"
        return list(weights.values())

    def place(
        self, model: nn.Module, weights: list[Weight], values: Mapping[str, Callable[[], Tensor]]
    ) -> list[tuple[Weight, Tensor]]:
        """A tensor that `values` lacks keeps its own. Those that are to be streamed are returned, and not assigned."""
        empty.require_loadable(model)
        empty.cut_graphs(model)
        if lacking := [each.names[0] for each in weights if each.tensor.is_meta and not values.keys() & each.names]:
            raise PacelineError(f"There are no values for {some_of(lacking)}. Use load_checkpoint_and_dispatch.")
        quantised, spill, on_host = quantising.choose(model, self.quantization), Spill(self.folder), []
        with (
            showing_progress("Loading weights", sum(each.tensor.nbytes for each in weights)) as advance,
            closing(spill),
        ):
            for weight in weights:
                name, size = next(filter(values.__contains__, weight.names), weight.names[0]), weight.tensor.nbytes
                value = source = values[name]() if name in values else _on_host(weight.tensor).detach()
                is_cast = name in values and weight.tensor.is_floating_point()
                dtype: torch.dtype | None = (is_cast and self.dtype) or weight.tensor.dtype
                if name in quantised:
                    value, dtype = (
                        quantising.quantise(source.to(self._device_of(weight), dtype), str(self.quantization)),
                        None,
                    )
                    mapped.release(source)
                    weight.tensor.requires_grad_(False)
                value = quantising.map_plain(partial(self._settle, name, weight, dtype, spill), value)
                if self.streams and weight.place in ("cpu", "disk"):
                    on_host.append((weight, value))
                else:
                    weight.assign(value)
                if value is not source and size >= _WORTH_RETURNING:
                    return_freed_memory()
                advance(size)
        return on_host

    def _device_of(self, weight: Weight) -> torch.device:
        return self.main if weight.place in ("cpu", "disk", "main") else memory.torch_device(weight.place)

    def _settle(self, name: str, weight: Weight, dtype: torch.dtype | None, spill: Spill, value: Tensor) -> Tensor:
        dtype, is_mapped, is_on_host = dtype or value.dtype, mapped.pages_of(value), weight.place in ("cpu", "disk")
        may_stay = weight.place == "disk" or (is_on_host and self.may_stay_mapped(name))
        if is_mapped and may_stay and self._can_use_in_place(value, dtype):
            self._taken.add(value.data_ptr())
            return value
        if weight.place == "disk" and value.nbytes >= SMALL_BYTES:
            return spill.put(value, dtype)
        copy = value.to("cpu" if is_on_host else self._device_of(weight), dtype, copy=bool(is_mapped))
        mapped.release(value)
        return copy.contiguous() if self.streams and is_on_host else copy

    def _can_use_in_place(self, value: Tensor, dtype: torch.dtype) -> bool:
        """A file may have stored once what the model has twice."""
        is_readable = _TAKES_ANY_ADDRESS or self.streams or not value.data_ptr() % value.itemsize
        is_fit = value.dtype == dtype and value.nbytes >= SMALL_BYTES and (value.is_contiguous() or not self.streams)
        return is_readable and is_fit and value.data_ptr() not in self._taken


def _on_host(tensor: Tensor) -> Tensor:
    return tensor.on_host() if isinstance(tensor, Streamed) else tensor
