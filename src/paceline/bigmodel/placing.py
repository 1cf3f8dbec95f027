"""Giving each of a model's tensors its values and its place."""

from bisect import bisect_left
from collections.abc import Callable, Hashable, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor, nn

from paceline.bigmodel import memory, quantising
from paceline.bigmodel.layers import SMALL_BYTES, device_of, every_tensor, kept_in_fp32, staying
from paceline.bigmodel.planning import ON_HOST, Device
from paceline.bigmodel.spilling import Spill
from paceline.bigmodel.streaming import Streamed
from paceline.config.errors import PacelineError, some_of
from paceline.config.system import IS_X86
from paceline.parallel import empty
from paceline.runtime.progress import showing_progress
from paceline.tensors import mapped
from paceline.tensors.weights import tie_key
from paceline.tuning.allocator import return_freed_memory

_WORTH_RETURNING = 2**20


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


class _Spans:
    """Stretches of memory, none of which overlap."""

    def __init__(self) -> None:
        self._spans: list[tuple[int, int, str]] = []

    def claim(self, tensor: Tensor, name: str) -> str | None:
        """Returns the name of one that has some of the tensor's memory already."""
        if tensor.layout != torch.strided or not tensor.numel():
            return None
        start, end = tensor.data_ptr(), tensor.data_ptr() + mapped.extent(tensor) * tensor.itemsize
        at = bisect_left(self._spans, (end,))
        if at and self._spans[at - 1][1] > start:
            return self._spans[at - 1][2]
        self._spans.insert(at, (start, end, name))
        return None


@dataclass
class Placer:
    main: torch.device
    """Where weights that are on the host are used."""
    streams: bool
    spill: Spill
    dtype: torch.dtype | None = None
    quantization: str | None = None
    may_stay_mapped: Callable[[str], bool] = lambda _: True
    _taken: _Spans = field(default_factory=_Spans)

    def find(self, model: nn.Module, device_map: Mapping[str, Device], offload_buffers: bool) -> list[Weight]:
        """Tied weights go to the first of their places, with any accelerator before the host."""
        weights: dict[Hashable, Weight] = {}
        for name, tensor in every_tensor(model):
            weight = weights.setdefault(tie_key(tensor), Weight())
            weight.names.append(name)
            weight.tensors[id(tensor)] = tensor
        stays, spans = staying(model, offload_buffers), _Spans()
        for weight in (each for each in weights.values() if type(each.tensor) is nn.Parameter and each.tensor.is_cpu):
            if (other := spans.claim(weight.tensor, weight.names[0])) is not None:  # as a transposed tie is
                stays |= {other, weight.names[0]}
        for weight in weights.values():
            places = [each for name in weight.names if (each := device_of(name, device_map)) is not None] or ["cpu"]
            weight.place = min(places, key=lambda each: (each == "disk", each == "cpu"))
            if weight.place in ON_HOST and weight.names[0] in stays:
                weight.place = "main"
        return list(weights.values())

    def place(
        self, model: nn.Module, weights: list[Weight], values: Mapping[str, Callable[[], Tensor]]
    ) -> list[tuple[Weight, Tensor]]:
        """A tensor that `values` lacks keeps its own. Those that are to be streamed are returned, and not assigned."""
        empty.require_loadable(model)
        if lacking := [each.names[0] for each in weights if each.tensor.is_meta and not values.keys() & each.names]:
            raise PacelineError(f"There are no values for {some_of(lacking)}. Use load_checkpoint_and_dispatch.")
        quantised, wide, on_host = quantising.choose(model, self.quantization), kept_in_fp32(model, self.dtype), []
        total = sum(each.tensor.nbytes for each in weights)
        with showing_progress("Loading weights", total) as advance, closing(self.spill):
            for weight in weights:
                name, own = next(filter(values.__contains__, weight.names), weight.names[0]), weight.tensor
                if name not in values and self._is_another_librarys(weight):
                    continue
                source, size = values[name]() if name in values else _on_host(own).detach(), own.nbytes
                is_cast = self.dtype and name in values and own.is_floating_point()
                dtype = (torch.float32 if name in wide else self.dtype) if is_cast else own.dtype
                value = source
                if name in quantised:
                    value = quantising.quantise(source.to(self._device_of(weight), dtype), str(self.quantization))
                    mapped.release(source)
                    own.requires_grad_(False)
                # The parts of a quantised weight keep dtypes of their own.
                settle = partial(self._settle, name, weight, None if quantising.is_quantised(value) else dtype)
                value = quantising.map_plain(settle, value)
                if self.streams and weight.place in ON_HOST:
                    on_host.append((weight, value))
                else:
                    weight.assign(value)
                if value is not source and size >= _WORTH_RETURNING:
                    return_freed_memory()
                advance(size)
        return on_host

    def _is_another_librarys(self, weight: Weight) -> bool:
        """Such as bitsandbytes' weights, which have state of their own and are where they belong already."""
        is_foreign = type(weight.tensor) not in (Tensor, nn.Parameter, Streamed) and not self.quantization
        return is_foreign and weight.place not in ON_HOST and weight.tensor.device == self._device_of(weight)

    def _device_of(self, weight: Weight) -> torch.device:
        return self.main if weight.place in (*ON_HOST, "main") else memory.torch_device(weight.place)

    def _settle(self, name: str, weight: Weight, dtype: torch.dtype | None, value: Tensor) -> Tensor:
        dtype, is_mapped, is_on_host = dtype or value.dtype, mapped.pages_of(value), weight.place in ON_HOST
        may_stay = is_on_host and self.may_stay_mapped(name)
        # A file may have stored once what the model has twice.
        if is_mapped and may_stay and self._can_use(value, dtype) and self._taken.claim(value, name) is None:
            return value
        if weight.place == "disk" and value.nbytes >= SMALL_BYTES:
            return self.spill.put(value, dtype)
        copy = value.to("cpu" if is_on_host else self._device_of(weight), dtype, copy=bool(is_mapped))
        mapped.release(value)
        return copy.contiguous() if self.streams and is_on_host else copy

    def _can_use(self, value: Tensor, dtype: torch.dtype) -> bool:
        # Older files do not align their tensors.
        is_readable = IS_X86 or self.streams or not value.data_ptr() % value.itemsize
        is_fit = value.dtype == dtype and value.nbytes >= SMALL_BYTES and (value.is_contiguous() or not self.streams)
        return is_readable and is_fit


def _on_host(tensor: Tensor) -> Tensor:
    return quantising.map_plain(lambda each: each.on_host() if isinstance(each, Streamed) else each, tensor)
