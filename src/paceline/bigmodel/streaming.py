"""Weights that stay on the host, and are brought to a device for each use.

To torch such a weight is on the device. Any operation on it fetches its layer, whoever runs it, and autograd keeps
the stand-in and not the copy. So no use can miss it, and a backward pass streams too.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from paceline.bigmodel.copying import Copy, Link
from paceline.bigmodel.feeding import Feeder
from paceline.bigmodel.planning import WINDOW
from paceline.config import internals
from paceline.config.errors import PacelineError
from paceline.tensors import elsewhere, mapped, nested
from paceline.tensors.weights import as_bytes

_ALIGNMENT = 256


def forget_casts(*_: object) -> None:
    """A forward hook, or autocast would come to hold a copy of every weight. Within an operation it would deadlock."""
    if not torch.compiler.is_compiling():
        torch.clear_autocast_cache()


def put_host_tensors(module: torch.nn.Module, state: dict[str, Any], prefix: str, __: Any) -> None:
    """A hook on `state_dict`, so that whatever saves it gets plain tensors."""
    for name, _ in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
        if isinstance(value := state.get(prefix + name), Streamed) and not isinstance(value, torch.nn.Parameter):
            state[prefix + name] = value.on_host()


class Streamer:
    def __init__(self, layers: Sequence[Sequence[Tensor]], link: Link, is_short_of_memory: bool) -> None:
        """`layers` hold contiguous tensors on the host. If that is short of memory, mapped ones are let go of."""
        self.device, self._link, self._layers, self._releases = link.device, link, layers, is_short_of_memory
        self._offsets = [
            [0, *accumulate(-(-each.nbytes // _ALIGNMENT) * _ALIGNMENT for each in layer)] for layer in layers
        ]
        sizes = [offsets[-1] for offsets in self._offsets]
        self._feeder = Feeder(self, sizes, WINDOW * max(sizes))
        self._versions = [list(map(internals.version, layer)) for layer in layers]

    def stand_ins(self, layer: int) -> list[Tensor]:
        places = zip(self._layers[layer], self._offsets[layer], strict=False)
        return [Streamed(elsewhere.outline(host), _Home(self, layer, offset, host)) for host, offset in places]

    def on_device(self, layer: int) -> Tensor:
        if (versions := list(map(internals.version, self._layers[layer]))) != self._versions[layer]:
            self._versions[layer] = versions
            self._feeder.forget(layer)
        copy = self._feeder.get(layer)
        copy.wait()
        return copy.data

    def fetch(self, layer: int) -> Copy:
        tensors, offsets = self._layers[layer], self._offsets[layer]
        for pages in filter(None, map(mapped.pages_of, tensors)):
            pages.read()
        return self._link.copy(list(zip(offsets, map(as_bytes, tensors), strict=False)), offsets[-1])

    def drop(self, layer: int) -> None:
        self._link.note_drop()
        for tensor in self._layers[layer] if self._releases else ():
            mapped.release(tensor)


class _Home(NamedTuple):
    streamer: Streamer
    layer: int
    offset: int
    host: Tensor


class Streamed(Tensor):
    _like: Tensor
    """On the meta device: which view of the weight this is."""
    _home: _Home

    __torch_function__ = internals.NO_TORCH_FUNCTION

    def __new__(cls, like: Tensor, home: _Home) -> Self:
        self: Self = internals.tensor_without_memory(cls, like, home.streamer.device)
        self._like, self._home = like, home
        return self

    @classmethod
    @internals.never_compiled  # type: ignore[untyped-decorator]
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # In inference mode `to` and `reshape` arrive whole, and count as views though they may copy.
        if operator.is_view and (result := operator.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        if operator.is_view and isinstance(first := args[0], Streamed):
            with torch.inference_mode(first.is_inference()):  # a view must be of its base's kind
                views = operator(first._like, *args[1:], **kwargs)
                return nested.map_tensors(lambda like: cls(like, first._home), views)
        written = [
            each
            for each in nested.tensors(internals.written_arguments(operator, args, kwargs))
            if isinstance(each, Streamed)
        ]
        if written and torch.Tag.inplace_view in operator.tags:
            raise PacelineError(f"{operator} would change the shape of an offloaded weight. Use its plain form.")
        real = {id(each): each.fetched() for each in nested.tensors((args, kwargs)) if isinstance(each, Streamed)}
        real_args, real_kwargs = nested.map_tensors(lambda each: real.get(id(each), each), (args, kwargs))
        result = operator(*real_args, **real_kwargs)
        for each in written:
            if not torch.equal(host := each.on_host(), values := real[id(each)].cpu()):  # a write would take memory
                host.copy_(values)
        return written[0] if written and result is real[id(written[0])] else result

    def fetched(self) -> Tensor:
        streamer, layer, offset, host = self._home
        return self._viewing(streamer.on_device(layer)[offset : offset + host.nbytes])

    def on_host(self) -> Tensor:
        """With no copy."""
        return self._viewing(as_bytes(self._home.host))

    def _viewing(self, data: Tensor) -> Tensor:
        like, flat = self._like, data.view(self.dtype)
        return flat.as_strided(like.shape, like.stride(), flat.storage_offset() + like.storage_offset())

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        if getattr(value, "_home", None) is not self._home or (value.shape, value.stride()) != (
            self.shape,
            self.stride(),
        ):
            raise PacelineError(
                "A streamed weight cannot be moved, cast or replaced. Dispatch the model where and as you want it, and "
                "give a weight new values with copy_."
            )

    def data_ptr(self) -> int:
        raise PacelineError("An offloaded weight has no address on the device. Give a custom kernel its clone().")

    def __dlpack__(self, **options: Any) -> Any:
        return self.fetched().clone().__dlpack__(**options)

    def share_memory_(self) -> Self:
        return self  # as for any tensor on a device

    def tolist(self) -> Any:
        return self.on_host().tolist()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._as_plain(self.on_host()).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self._as_plain(self.fetched().clone())

    def __repr__(self, **_: object) -> str:  # type: ignore[override]
        return f"Streamed({self.on_host()!r}, device={self.device})"

    def _as_plain(self, values: Tensor) -> Tensor:
        return torch.nn.Parameter(values, self.requires_grad) if isinstance(self, torch.nn.Parameter) else values
