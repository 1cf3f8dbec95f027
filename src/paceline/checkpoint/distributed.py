"""Folders of `torch.distributed.checkpoint`, in which Accelerate keeps the state of a sharded model."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from paceline.checkpoint.shards import as_parts
from paceline.runtime.team import CPU, Team
from paceline.tensors import sharded


def write(team: Team, state: dict[str, Any], path: Path) -> None:
    from torch.distributed.checkpoint import save

    with warnings.catch_warnings(action="ignore"):  # that it overwrites, or runs alone
        save(state, checkpoint_id=path, process_group=team.group(CPU))


def read(path: Path, live: Mapping[str, Any]) -> dict[str, Any]:
    """Tensors come as `Parts`. Of one that is stored under a name in `live`, only this process's shard is read."""
    from torch.distributed.checkpoint import FileSystemReader, load

    metadata = FileSystemReader(path).read_metadata()
    places = {key: (metadata.planner_data or {}).get(key, (key,)) for key in metadata.state_dict_metadata}
    flat = {key: _room_for(each, places[key], live) for key, each in metadata.state_dict_metadata.items()}
    with warnings.catch_warnings(action="ignore"):
        load(flat, checkpoint_id=path, no_dist=True)
    tree: dict[Any, Any] = {}
    for key, (*above, name) in places.items():
        node = tree
        for step in above:
            node = node.setdefault(step, {})
        node[name] = as_parts(value) if isinstance(value := flat[key], Tensor) else value
    return _with_lists(tree)  # type: ignore[no-any-return]


def _room_for(stored: Any, place: tuple[Any, ...], live: Mapping[str, Any]) -> Tensor | None:
    if not hasattr(stored, "size"):
        return None
    like = next((live[step] for step in place if sharded.is_sharded(live.get(step))), None)
    if like is not None and like.shape == stored.size:
        return torch.empty_like(like, dtype=stored.properties.dtype, requires_grad=False)
    return torch.empty(stored.size, dtype=stored.properties.dtype, device=CPU)


def _with_lists(node: Any) -> Any:
    if not isinstance(node, dict):
        return node
    items = {key: _with_lists(item) for key, item in node.items()}
    return [items[at] for at in range(len(items))] if items and all(type(key) is int for key in items) else items
