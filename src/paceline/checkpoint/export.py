"""Writing a model in the layout that Hugging Face's `from_pretrained` reads."""

import copy
import io
import json
import re
from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from paceline.checkpoint.storage import Folder
from paceline.checkpoint.threads import for_each_file
from paceline.config.errors import PacelineError
from paceline.tensors import weights

_STAGED = ".paceline-new-"


def write_model(
    model: nn.Module | None, state: Mapping[str, Any], folder: Folder, most_bytes: int, is_pickled: bool = False
) -> None:
    tensors, aliases = (dict(state), {}) if is_pickled else tied_once(state)
    stem, ending = ("pytorch_model", "bin") if is_pickled else ("model", "safetensors")
    shards = weights.into_files(tensors, most_bytes) or [{}]
    count = len(shards)
    names = [f"{stem}{f'-{number:05d}-of-{count:05d}' * (count > 1)}.{ending}" for number in range(1, count + 1)]
    files: dict[str, Iterable[Any]] = {name: [text.encode()] for name, text in _configs(model).items()}
    for name, shard in zip(names, shards, strict=True):
        own = {alias: kept for alias, kept in aliases.items() if kept in shard}
        files[name] = _pickled(shard) if is_pickled else weights.file_pieces(shard, own)
    if count > 1:
        index = {
            "metadata": {"total_size": sum(tensor.nbytes for tensor in tensors.values())},
            "weight_map": {key: name for name, shard in zip(names, shards, strict=True) for key in shard},
        }
        files[f"{stem}.{ending}.index.json"] = [json.dumps(index, indent=2).encode()]
    _replace_files(folder, files, stem, ending, reuses_names=count > 1 and names[0] in folder.names())


def _pickled(tensors: Mapping[str, Any]) -> Iterator[memoryview]:
    torch.save(tensors, file := io.BytesIO())
    yield file.getbuffer()


def _replace_files(folder: Folder, files: dict[str, Iterable[Any]], stem: str, ending: str, reuses_names: bool) -> None:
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
        folder.remove(f"{stem}.{ending}.index.json")
    for name in files:
        folder.replace(_STAGED + name, name)
    for name in folder.names():
        is_weights = re.fullmatch(rf"{stem}(-[0-9]{{5}}-of-[0-9]{{5}})?\.{ending}(\.index\.json)?", name)
        if name.startswith(_STAGED) or (is_weights and name not in files):
            folder.remove(name)
    folder.sync()


def tied_once(state: Mapping[str, Any]) -> tuple[dict[str, Tensor], dict[str, str]]:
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
