"""Deciding which process writes which tensor."""

import heapq
import json
from dataclasses import dataclass
from typing import Any

import torch
import xxhash
from torch import Tensor

from paceline.checkpoint import shards
from paceline.checkpoint.codec import Encoder, dtype_name
from paceline.config.errors import require_same
from paceline.runtime.world import World
from paceline.tensors import sharded, weights

_SPREAD_BYTES = 16 * 1024  # smaller tensors are left to the main process
_SAMPLED = 64


@dataclass
class Draft:
    """What one process adds to a checkpoint."""

    shared: dict[str, Any] | None
    own: dict[str, Any]
    table: dict[str, dict[str, Any]]
    """The dtype and whole shape of each tensor that it has a part of."""
    offsets: dict[str, tuple[int, ...]]
    tensors: dict[str, Tensor]
    """The parts to write. Until they are staged, these are the run's own."""


def make_draft(world: World, shared: dict[str, Any], own: dict[str, Any]) -> Draft:
    """`shared` is state that all processes have alike, or have a part of, and `own` is this process's."""
    common, private = Encoder(), Encoder()
    draft = Draft(None, {}, {}, {}, {})

    def encode() -> set[str]:
        draft.shared = {key: common.encode(value, key) for key, value in shared.items()}
        draft.own = {key: private.encode(value, f"process{world.rank}/{key}") for key, value in own.items()}
        return {name for name, tensor in (common.tensors | private.tensors).items() if sharded.is_split(tensor)}

    # What a pipeline's other stages lack counts as split also where it is whole.
    split = set().union(*world.exchange_result("save_state", encode))
    tensors = common.tensors | private.tensors
    alike = {name: tensor for name, tensor in common.tensors.items() if name not in split}

    def describe() -> tuple[int, int, dict[str, tuple[int, ...]]]:
        for name in split & tensors.keys():
            if (offset := shards.offset_to_write(name, tensors[name])) is not None:
                draft.offsets[name] = offset
        if world.size == 1:
            return 0, 0, draft.offsets
        return xxhash.xxh3_64_intdigest("".join(_layout(common.tensors)).encode()), _spot_check(alike), draft.offsets

    layouts, spot_checks, offsets = zip(*world.exchange_result("save_state", describe), strict=True)
    # Of the processes that have the same part, the first writes it.
    taken = {each for earlier in offsets[: world.rank] for each in earlier.items()}
    draft.offsets = dict(each for each in draft.offsets.items() if each not in taken)
    if len(set(layouts)) > 1:
        _name_difference(world, common.tensors)
    # Copies that the script has let differ must not be mixed into one that no process had.
    writers = _writers(alike, world.size if len(set(spot_checks)) == 1 else 1)
    for name, tensor in tensors.items():
        if name in split:
            if name in draft.offsets:
                draft.tensors[name] = sharded.local(tensor)
            elif world.rank > 0:
                continue
        elif name in private.tensors or writers.get(name, 0) == world.rank:
            draft.tensors[name] = tensor
        else:
            continue
        draft.table[name] = {"dtype": dtype_name(tensor.dtype), "shape": list(tensor.shape)}
    draft.shared = draft.shared if world.rank == 0 else None
    return draft


def digest(value: Any, path: str) -> int:
    """Equal on processes that have equal values, or parts of one value."""
    encoder = Encoder()
    result = xxhash.xxh3_64(json.dumps(encoder.encode(value, path)).encode())
    for tensor in encoder.tensors.values():
        for piece in () if sharded.is_split(tensor) else weights.pieces(tensor):
            result.update(piece)
    return result.intdigest()


def _is_spread(tensor: Tensor) -> bool:
    return tensor.nbytes >= _SPREAD_BYTES


def _writers(tensors: dict[str, Tensor], processes: int) -> dict[str, int]:
    loads = [(0, rank) for rank in range(processes)]
    writers = {}
    for size, name in sorted(((each.nbytes, name) for name, each in tensors.items() if _is_spread(each)), reverse=True):
        load, writers[name] = loads[0]
        heapq.heapreplace(loads, (load + size, writers[name]))
    return writers


def _spot_check(tensors: dict[str, Tensor]) -> int:
    samples: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
    for tensor in filter(_is_spread, tensors.values()):
        span = sum((length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride(), strict=True))
        sample = tensor.detach().as_strided((_SAMPLED,), (span // _SAMPLED,))
        samples.setdefault((tensor.device, tensor.dtype), []).append(sample)
    return xxhash.xxh3_64_intdigest(b"".join(p for each in samples.values() for p in weights.pieces(torch.cat(each))))


def _layout(tensors: dict[str, Tensor]) -> list[str]:
    return [f"{name}: {tensor.dtype} {tuple(tensor.shape)}" for name, tensor in tensors.items()]


def _name_difference(world: World, tensors: dict[str, Tensor]) -> None:
    for sides in zip(*world.exchange("save_state", [*_layout(tensors), "nothing more"]), strict=False):
        require_same("the state to save", sides, "Every process must prepare and step the same objects.")
