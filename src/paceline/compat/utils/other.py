"""Unwrapping, compiling and saving."""

import copy
import functools
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from paceline.checkpoint import export, foreign
from paceline.checkpoint.storage import LocalFolder
from paceline.compat._wrappers import Wrapper
from paceline.compat.state import PartialState
from paceline.config.conventions import ACCELERATES
from paceline.config.settings import Config
from paceline.parallel.blocks import find_blocks
from paceline.parallel.compiling import Compiled, compile_blocks
from paceline.tensors import sharded, weights
from paceline.training.forward import PreparedForward

_WRAPPERS = (Wrapper, nn.parallel.DistributedDataParallel, nn.DataParallel)


def is_compiled_module(module: Any) -> bool:
    return isinstance(module, nn.Module) and "_orig_mod" in dict(module.named_children())


def has_compiled_regions(module: nn.Module) -> bool:
    return any(isinstance(each.forward, Compiled) or is_compiled_module(each) for each in module.modules())


def compile_regions(module: nn.Module, **compile_kwargs: Any) -> nn.Module:
    """Compiles the repeated blocks, in place."""
    backend = compile_kwargs.pop("backend", "inductor")
    config = Config(compile=backend, conventions=ACCELERATES, compile_options=compile_kwargs)
    compile_blocks(module, find_blocks(module, ()), config, may_be_whole=True)
    return module


def extract_model_from_parallel(
    model: nn.Module, keep_fp32_wrapper: bool = True, keep_torch_compile: bool = True, recursive: bool = False
) -> Any:
    compiled: Any = None
    while isinstance(model, _WRAPPERS) or is_compiled_module(model) or type(model).__name__ == "DeepSpeedEngine":
        compiled = model if is_compiled_module(model) else compiled
        model = next(iter(model.children())) if is_compiled_module(model) else model.module  # type: ignore[assignment]
    for name, child in model.named_children() if recursive else ():
        setattr(model, name, extract_model_from_parallel(child, recursive=True))
    if not keep_fp32_wrapper:
        PreparedForward.remove_from(model)
    if compiled is None or not keep_torch_compile:
        return model
    return compiled if compiled._orig_mod is model else torch.compile(model)


def model_has_dtensor(model: nn.Module) -> bool:
    return any(map(sharded.is_sharded, model.parameters()))


def wait_for_everyone() -> None:
    PartialState().wait_for_everyone()


def clean_state_dict_for_safetensors(state_dict: dict[str, Any]) -> dict[str, Any]:
    return {name: each.contiguous() for name, each in export.tied_once(state_dict)[0].items()}


def save(obj: Any, f: Any, save_on_each_node: bool = False, safe_serialization: bool = False) -> None:
    """On the main process. A file that is there already stays until the new one is whole."""
    state = PartialState()
    if not (state.is_local_main_process if save_on_each_node else state.is_main_process):
        return
    if hasattr(f, "write"):
        if safe_serialization:
            f.writelines(weights.file_pieces(*export.tied_once(obj)))
        else:
            torch.save(obj, f)
        return
    path = Path(f).resolve()
    folder, staged = LocalFolder(path.parent), f".paceline-new-{path.name}"
    try:
        with (folder.path / staged).open("wb") as file:
            save(obj, file, save_on_each_node, safe_serialization)
        folder.replace(staged, path.name)
    finally:
        folder.remove(staged)


def load(f: Any, map_location: Any = None, **kwargs: Any) -> Any:
    with torch.serialization.safe_globals(foreign.plain_globals()):
        return torch.load(f, map_location, **{"weights_only": True} | kwargs)


def get_pretty_name(obj: Any) -> str:
    return str(getattr(obj, "__qualname__", None) or getattr(obj, "__name__", type(obj).__qualname__))


def merge_dicts(source: dict[Any, Any], destination: dict[Any, Any]) -> dict[Any, Any]:
    for key, value in source.items():
        destination[key] = merge_dicts(value, destination.get(key, {})) if isinstance(value, dict) else copy.copy(value)
    return destination


def is_port_in_use(port: int | None = None) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port or 29500)) == 0


def get_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def convert_bytes(size: float) -> str:
    power = min(max(int(size).bit_length() - 1, 0) // 10, 5)
    return f"{round(size / 1024**power, 2) if power else size} {('bytes', 'KB', 'MB', 'GB', 'TB', 'PB')[power]}"


def recursive_getattr(obj: Any, attr: str) -> Any:
    return functools.reduce(getattr, attr.split("."), obj)


def get_module_children_bottom_up(model: nn.Module, return_fqns: bool = False) -> list[Any]:
    def walk(path: str, module: nn.Module) -> Iterator[Any]:
        for name, child in module.named_children():
            yield from walk(f"{path}.{name}".lstrip("."), child)
        yield (path, module) if return_fqns else module

    return list(walk("", model))
