"""An offload folder: a file of raw bytes for each tensor, and `index.json`."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from paceline.bigmodel import headers
from paceline.bigmodel.stored import Stored
from paceline.checkpoint.codec import dtype_name, named_dtype
from paceline.checkpoint.storage import LocalFolder
from paceline.config.errors import InvalidValueError
from paceline.tensors import weights

Index = dict[str, dict[str, Any]]


def offload_weight(weight: Tensor, weight_name: str, offload_folder: Any, index: Index | None = None) -> Index | None:
    _replace(offload_folder, f"{weight_name}.dat", weights.pieces(weight) if weight.numel() else [b"\0"])
    if index is not None:
        index[weight_name] = {"dtype": dtype_name(weight.dtype), "shape": list(weight.shape)}
    return index


def load_offloaded_weight(weight_file: Any, weight_info: dict[str, Any]) -> Tensor:
    name = Path(weight_file).name.removesuffix(".dat")
    return OffloadedWeightsLoader(save_folder=Path(weight_file).parent, index={name: weight_info})[name]


def save_offload_index(index: Index | None, offload_folder: Any) -> None:
    """Adds to the one that is there."""
    if index:
        _replace(offload_folder, "index.json", [json.dumps(_index_in(offload_folder) | index, indent=2).encode()])


def offload_state_dict(save_dir: Any, state_dict: Mapping[str, Tensor]) -> None:
    index: Index = {}
    for name, tensor in state_dict.items():
        offload_weight(tensor, name, save_dir, index)
    save_offload_index(index, save_dir)


def extract_submodules_state_dict(state_dict: Mapping[str, Any], submodule_names: list[str]) -> dict[str, Any]:
    paths = tuple(f"{name}." for name in submodule_names)
    return {name: value for name, value in state_dict.items() if f"{name}.".startswith(paths)}


class PrefixedDataset(Mapping[str, Tensor]):
    """The entries under a prefix, which a key is given without."""

    def __init__(self, dataset: Mapping[str, Tensor], prefix: str) -> None:
        self.dataset, self.prefix = dataset, prefix

    def __getitem__(self, key: str) -> Tensor:
        return self.dataset[self.prefix + key]

    def __iter__(self) -> Iterator[str]:
        return (key.removeprefix(self.prefix) for key in self.dataset if key.startswith(self.prefix))

    def __len__(self) -> int:
        return sum(1 for _ in self)


class OffloadedWeightsLoader(Mapping[str, Tensor]):
    """Tensors from memory, or mapped from the files that an index names."""

    def __init__(
        self, state_dict: Any = None, save_folder: Any = None, index: Index | None = None, device: Any = None
    ) -> None:
        if state_dict is None and save_folder is None and index is None:
            raise InvalidValueError("OffloadedWeightsLoader needs a state_dict, a save_folder or an index.")
        self.state_dict, self.save_folder, self.device = state_dict or {}, save_folder, device
        self.index = _index_in(save_folder) if index is None and save_folder is not None else index or {}
        self.all_keys = list(dict.fromkeys([*self.state_dict, *self.index]))

    def __getitem__(self, key: str) -> Tensor:
        if key in self.state_dict:
            return self.state_dict[key]  # type: ignore[no-any-return]
        entry = self.index[key]
        tensor = Stored(headers.read_offloaded(self.save_folder, {key: entry}), "the offloaded weights").tensor(key)
        return tensor.to(self.device or "cpu", named_dtype(entry["dtype"]) if "dtype" in entry else tensor.dtype)

    def __iter__(self) -> Iterator[str]:
        return iter(self.all_keys)

    def __len__(self) -> int:
        return len(self.all_keys)


def _index_in(folder: Any) -> Index:
    path = Path(folder, "index.json")
    return json.loads(path.read_bytes()) if path.is_file() else {}


def _replace(folder: Any, name: str, pieces: Any) -> None:
    """Never in place, since a model may have the old file mapped."""
    if Path(name).name != name:
        raise InvalidValueError(f"{name!r} cannot be the name of a file in {folder}.")
    (local := LocalFolder(Path(folder))).path.mkdir(parents=True, exist_ok=True)
    with (local.path / f"{name}.new").open("wb") as file:
        file.writelines(pieces)
    local.replace(f"{name}.new", name)
