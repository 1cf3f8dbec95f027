"""Writing a model in the layout that Hugging Face's `from_pretrained` reads."""

import copy
import json
import re
from collections.abc import Hashable, Iterable, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from paceline.checkpoint.storage import Folder
from paceline.checkpoint.threads import for_each_file
from paceline.config.errors import PacelineError
from paceline.tensors import weights

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
_STAGED = ".paceline-new-"
_WEIGHT_FILE = re.compile(r"model(-[0-9]{5}-of-[0-9]{5})?\.safetensors|model\.safetensors\.index\.json")


def write_model(model: nn.Module | None, state: Mapping[str, Any], folder: Folder, most_bytes: int) -> None:
    tensors, aliases = _tied_once(state)
    shards = weights.into_files(tensors, most_bytes) or [{}]
    count = len(shards)
    names = (
        [f"model-{number:05d}-of-{count:05d}.safetensors" for number in range(1, count + 1)] if count > 1 else [SINGLE]
    )
    files: dict[str, Iterable[Any]] = {name: [text.encode()] for name, text in _configs(model).items()}
    for name, shard in zip(names, shards, strict=True):
        files[name] = weights.file_pieces(shard, {alias: kept for alias, kept in aliases.items() if kept in shard})
    if count > 1:
        index = {
            "metadata": {"total_size": sum(tensor.nbytes for tensor in tensors.values())},
            "weight_map": {key: name for name, shard in zip(names, shards, strict=True) for key in shard},
        }
        files[INDEX] = [json.dumps(index, indent=2).encode()]
    _replace_files(folder, files, reuses_names=count > 1 and names[0] in folder.names())


def _replace_files(folder: Folder, files: dict[str, Iterable[Any]], reuses_names: bool) -> None:
    """The old files stay until all the new ones are on disk, and no reader can get a mix of the two."""
    folder.make()
    try:
        for_each_file(lambda name: folder.write(_STAGED + name, files[name]), files)
    except BaseException:
        with suppress(Exception):
            for name in files:
                folder.remove(_STAGED + name)
        raise
    if reuses_names:
        folder.remove(INDEX)
    for name in files:
        folder.replace(_STAGED + name, name)
    for name in folder.names():
        if name.startswith(_STAGED) or (_WEIGHT_FILE.fullmatch(name) and name not in files):
            folder.remove(name)
    folder.sync()


def _tied_once(state: Mapping[str, Any]) -> tuple[dict[str, Tensor], dict[str, str]]:
    first_names: dict[Hashable, str] = {}
    tensors, aliases = {}, {}
    for name, value in state.items():
        is_plain = isinstance(value, Tensor) and type(value).__torch_dispatch__ is Tensor.__torch_dispatch__
        if not is_plain or value.layout != torch.strided or value.is_meta or value.dtype not in weights.DTYPES:
            kind = f"{value.layout} {value.dtype} on {value.device}" if is_plain else type(value).__name__
            raise PacelineError(f"save_model cannot write {name} to a safetensors file: it is a {kind}.")
        first = first_names.setdefault(weights.memory_key(value), name)
        if first == name:
            tensors[name] = value
        else:
            aliases[name] = first
    return tensors, aliases


def _configs(model: Any) -> dict[str, str]:
    """What a transformers model needs beside its weights."""
    if not hasattr(type(model), "config_class") or not hasattr(getattr(model, "config", None), "to_json_string"):
        return {}
    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__], model.dtype
    configs = {"config.json": config, "generation_config.json": getattr(model, "generation_config", None)}
    return {name: each.to_json_string() for name, each in configs.items() if each is not None}
