"""Carrying out a device map: placing the weights, and patching the model to page, stream and move its inputs."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from paceline.bigmodel import copying, memory, paging, quantising, streaming, watching
from paceline.bigmodel.crossing import OnDevice
from paceline.bigmodel.layers import device_of, every_tensor
from paceline.bigmodel.placing import Placer, Weight
from paceline.bigmodel.planning import ON_HOST, Device
from paceline.bigmodel.quantising import plain_parts
from paceline.config import kinds, settings
from paceline.parallel import empty
from paceline.parallel.blocks import callable_parts
from paceline.tensors import mapped
from paceline.tuning import matmul


def install(
    model: nn.Module,
    device_map: dict[str, Device],
    placer: Placer,
    values: Mapping[str, Callable[[], Tensor]],
    budget: int | None,
    offload_buffers: bool,
    skip_keys: Any,
    force_hooks: bool,
) -> None:
    weights = placer.find(model, device_map, offload_buffers)
    with torch.inference_mode(False), empty.refilling(model):
        on_host = placer.place(model, weights, values)
        if on_host:
            _stream(model, on_host, placer.main, budget)
    parts = [each for weight in weights for each in plain_parts(weight.tensor)]
    watching.watch(model, [*parts, *(each for _, value in on_host for each in plain_parts(value))])
    _page(model, [] if placer.streams else weights, budget)
    if not placer.streams and settings.resolve({}).tune and matmul.onednn_is_faster():
        matmul.use_onednn(model)
    for tensor in (each.tensor for each in weights):
        if isinstance(tensor, streaming.Streamed) or quantising.is_quantised(tensor) or mapped.pages_of(tensor):
            mapped.mark_as_offloaded(tensor)
    OnDevice.remove_from(model)
    if force_hooks or on_host or len({each.device for each in parts}) > 1:
        _move_inputs(model, device_map, placer.main, skip_keys)
    empty.note_filled(model)
    vars(model)["hf_device_map"] = device_map
    if getattr(getattr(model, "config", None), "is_encoder_decoder", False):
        # Given a map, transformers' generate would ask Accelerate for a hook, unless the encoder has one.
        encoder: Any = model.get_encoder()  # type: ignore[operator]
        vars(encoder).setdefault("_hf_hook", SimpleNamespace())


def withdraw(module: nn.Module, moves: bool) -> None:
    """Undo the dispatch of this module alone. If it `moves` them, its own weights are then plain, on the host."""
    for _, tensor in every_tensor(module, recurse=False) if moves else ():
        if isinstance(tensor, streaming.Streamed):
            empty.take_values(tensor, tensor.on_host())
        elif not (tensor.is_cpu or tensor.is_meta):
            tensor.data = tensor.data.cpu()
    OnDevice.remove_from_own(module)


def _page(model: nn.Module, weights: list[Weight], budget: int | None) -> None:
    units: dict[tuple[str, ...], list[Tensor]] = defaultdict(list)
    resident = 0
    for weight in weights:
        for part in plain_parts(weight.tensor):
            if weight.place == "disk" and mapped.pages_of(part):
                units[_owners(weight)].append(part)
            else:
                resident += part.nbytes
    paging.page(model, [paging.Unit(*each) for each in units.items()], resident, budget)


def _stream(model: nn.Module, on_host: list[tuple[Weight, Tensor]], device: torch.device, budget: int | None) -> None:
    layers: dict[tuple[str, ...], list[Tensor]] = defaultdict(list)
    for weight, value in on_host:
        layers[_owners(weight)] += plain_parts(value)
    make_link, size = copying.link_maker(device), sum(each.nbytes for layer in layers.values() for each in layer)
    assert make_link is not None
    is_short = size > min(memory.free_host_memory(), size if budget is None else budget)
    streamer = streaming.Streamer(list(layers.values()), make_link(), is_short)
    stand_ins = {owners: iter(streamer.stand_ins(number)) for number, owners in enumerate(layers)}
    for weight, value in on_host:
        weight.assign(quantising.map_plain(partial(_next_of, stand_ins[_owners(weight)]), value))
    for path in {path for owners in layers for path in owners}:
        model.get_submodule(path).register_state_dict_post_hook(streaming.put_host_tensors)
        model.get_submodule(path).register_forward_hook(streaming.forget_casts)


def _move_inputs(model: nn.Module, device_map: Mapping[str, Device], main: torch.device, skip_keys: Any) -> None:
    """At each module that the map names, and each that has weights, since a model's methods may call those directly."""
    skip_keys = getattr(model, "_skip_keys_device_placement", None) if skip_keys is None else skip_keys
    skipped, roots = kinds.NAMES.read(skip_keys or (), "skip_keys"), list(callable_parts(model))
    named = {part for path, each in model.named_modules() if path in device_map for part in callable_parts(each)}
    for path, module in model.named_modules():
        own = next(module.parameters(recurse=False), None)
        if own is not None or module in named or module in roots:
            first = next(module.parameters(), None) if own is None else own
            place = device_of(path, device_map)
            planned = main if place is None or place in ON_HOST else memory.torch_device(place)
            OnDevice(module, planned if first is None else first.device, skipped, returns=module in roots)


def _owners(weight: Weight) -> tuple[str, ...]:
    return tuple(name.rpartition(".")[0] for name in weight.names)


def _next_of(stand_ins: Iterator[Tensor], _: Tensor) -> Tensor:
    return next(stand_ins)
