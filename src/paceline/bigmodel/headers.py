"""Finding a model's weight files, and reading what is where in them. For safetensors this needs no torch."""

import json
import math
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from paceline.config import kinds
from paceline.config.errors import PacelineError

NAMES = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
_PATTERNS = ("*.safetensors.index.json", "*.safetensors", "*.bin.index.json", "*.bin", "*.pt", "*.pth")
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_LONGEST_HEADER = 100_000_000  # the format's own limit
_DTYPES = {
    **{f"F{bits}": (f"float{bits}", bits // 8) for bits in (16, 32, 64)},
    **{f"I{bits}": (f"int{bits}", bits // 8) for bits in (8, 16, 32, 64)},
    **{f"U{bits}": (f"uint{bits}", bits // 8) for bits in (8, 16, 32, 64)},
    "BF16": ("bfloat16", 2),
    "BOOL": ("bool", 1),
    "C64": ("complex64", 8),
    "F8_E4M3": ("float8_e4m3fn", 1),
    "F8_E5M2": ("float8_e5m2", 1),
    "F8_E4M3FNUZ": ("float8_e4m3fnuz", 1),
    "F8_E5M2FNUZ": ("float8_e5m2fnuz", 1),
    "F8_E8M0": ("float8_e8m0fnu", 1),
}


@dataclass(frozen=True)
class Entry:
    """A tensor in a file."""

    path: Path
    dtype: str
    """As torch names it."""
    itemsize: int
    shape: tuple[int, ...]
    offset: int = 0
    strides: tuple[int, ...] | None = None
    loaded: Any = None
    """The tensor itself, from a file so old that it cannot be mapped."""

    @property
    def numel(self) -> int:
        return math.prod(self.shape)


def read_entries(checkpoint: object) -> dict[str, Entry]:
    """`checkpoint` is a file, an index, a folder or a Hub id. Every file is checked, and no tensor is read."""
    found = _download(str(checkpoint)) if is_hub_id(checkpoint) else _find(local_path(checkpoint))
    if found.suffix != ".json":
        return _entries_of(found)
    shards = _read_index(found)
    if missing := sorted(name for name in set(shards.values()) if not found.with_name(name).is_file()):
        raise PacelineError(f"{found} names {missing[0]}, which is missing.")
    files = {name: _entries_of(found.with_name(name)) for name in sorted(set(shards.values()))}
    for name in (name for name, file in shards.items() if name not in files[file]):
        raise PacelineError(f"{found} says that {name} is in {shards[name]}, but it is not.")
    return {name: each for file in files for name, each in files[file].items() if shards.get(name, file) == file}


def read_hub_headers(name: str) -> dict[str, Entry]:
    """Without downloading the tensors."""
    files = _asking_hub(name, lambda hub: hub.get_safetensors_metadata(name)).files_metadata
    return {
        key: Entry(Path(file), *_dtype(each.dtype, key), tuple(each.shape))
        for file, header in files.items()
        for key, each in header.tensors.items()
    }


def read_offloaded(folder: Any, index: Any) -> dict[str, Entry]:
    """An offload index of Accelerate's: given, or in its folder. It names raw files there, or safetensors anywhere."""
    try:
        if index is None and folder is not None and (path := local_path(folder) / "index.json").is_file():
            index = json.loads(path.read_bytes())
        headers = cache(_entries_of)
        return {
            name: headers(Path(each["safetensors_file"]))[each.get("weight_name", name)]
            if "safetensors_file" in each
            else _raw_entry(local_path(folder), name, each)
            for name, each in (index or {}).items()
        }
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise PacelineError(f"The offload index does not describe its files: {error!r}") from None


def is_hub_id(checkpoint: object) -> bool:
    """A name such as `checkpoints/best` is a mistyped path if its first part is here."""
    if not isinstance(checkpoint, str) or not _HUB_ID.fullmatch(checkpoint):
        return False
    return not os.path.lexists(checkpoint.partition("/")[0]) and not any(map(Path(checkpoint).match, _PATTERNS))


def local_path(checkpoint: object) -> Path:
    location = kinds.PATH.read(checkpoint, "The checkpoint").removeprefix("file://")
    if "://" in location:
        raise PacelineError(f"Weights are read from local files, so download {location} first.")
    return Path(location).expanduser()


def _find(path: Path) -> Path:
    if found := next(filter(Path.is_file, (path, *(path / name for name in NAMES))), None):
        return found
    for pattern in _PATTERNS:
        names = sorted(each.name for each in path.glob(pattern) if not each.name.startswith("."))
        if len(names) > 1 or any(re.search(r"-of-\d+", name) for name in names):
            raise PacelineError(f"{path} has {', '.join(names[:3])}, and no one index. Name the file to load.")
        if names:
            return path / names[0]
    raise PacelineError(f"{path} is neither a file of weights nor a folder with {NAMES[0]} or its index.")


def _download(name: str) -> Path:
    def download(hub: Any) -> Path:
        for file in NAMES:
            try:
                found = Path(hub.hf_hub_download(name, file))
            except hub.errors.EntryNotFoundError as error:
                lack = error
                continue
            for shard in sorted(set(_read_index(found).values())) if found.suffix == ".json" else ():
                hub.hf_hub_download(name, shard, revision=found.parent.name)
            return found
        raise lack

    found: Path = _asking_hub(name, download)
    return found


def _asking_hub(name: str, ask: Callable[[Any], Any]) -> Any:
    if not find_spec("huggingface_hub"):
        raise PacelineError(f"{name} is no file or folder. To load from the Hub, run: pip install 'paceline[hub]'")
    try:
        return ask(import_module("huggingface_hub"))
    except PacelineError:
        raise
    except Exception as error:  # those of its HTTP client have no base in common with its own
        reason = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise PacelineError(f"{name} is no file or folder, and the Hub gave no weights for it: {reason}") from error


def _read_index(path: Path) -> dict[str, str]:
    try:
        shards: dict[str, str] = json.loads(path.read_bytes())["weight_map"]
        if outside := [name for name in set(shards.values()) if Path(name).name != name or name in ("", "..")]:
            raise PacelineError(f"{path} names {outside[0]}, which is not a file beside it.")
    except OSError as error:
        raise PacelineError(f"{path} cannot be read: {error.strerror}.") from None
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise PacelineError(f"{path} is not an index of weights: it needs a weight_map of names to files.") from None
    return shards


def _entries_of(path: Path) -> dict[str, Entry]:
    try:
        with path.open("rb") as file:
            start, size = file.read(9), os.fstat(file.fileno()).st_size
            if start.startswith(b"version h"):
                raise PacelineError(f"{path} is a Git LFS pointer, and not the weights. Run: git lfs pull")
            if path.suffix != ".safetensors" and start[8:] != b"{":
                return import_module("paceline.bigmodel.pickled").entries_of(path)  # type: ignore[no-any-return]
            if not 2 <= (length := int.from_bytes(start[:8], "little")) <= min(size - 8, _LONGEST_HEADER):
                raise PacelineError(f"{path} is truncated or no safetensors file: its {size} bytes hold no header.")
            header = json.loads(start[8:] + file.read(length - 1))
        header.pop("__metadata__", None)
        return {name: _entry(path, name, each, 8 + length, size) for name, each in header.items()}
    except OSError as error:
        raise PacelineError(f"{path} cannot be read: {error.strerror}.") from None
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise PacelineError(f"{path} cannot be read as safetensors: its header is damaged ({error!r}).") from None


def _entry(path: Path, name: str, described: dict[str, Any], base: int, size: int) -> Entry:
    start, end = map(kinds.INDEX.convert, described["data_offsets"])
    shape = tuple(map(kinds.INDEX.convert, described["shape"]))
    entry = Entry(path, *_dtype(described["dtype"], name), shape, base + start)
    if end - start != entry.numel * entry.itemsize:
        raise ValueError(f"{name} has {end - start} bytes for the shape {shape}")
    if base + end > size:
        raise PacelineError(f"{path} is truncated: it has {size} bytes, but {name} ends at byte {base + end}.")
    return entry


def _raw_entry(folder: Path, name: str, described: dict[str, Any]) -> Entry:
    if Path(name).name != name:
        raise PacelineError(f"The offload index names {name}, which is not a file in {folder}.")
    dtype, shape = described["dtype"], tuple(map(kinds.INDEX.convert, described["shape"]))
    entry = Entry(folder / f"{name}.dat", dtype, dict(_DTYPES.values())[dtype], shape)
    if (size := entry.path.stat().st_size) < entry.numel * entry.itemsize:
        raise PacelineError(f"{entry.path} is truncated: it has {size} bytes, for {dtype} of shape {shape}.")
    return entry


def _dtype(code: str, name: str) -> tuple[str, int]:
    if code not in _DTYPES:
        raise PacelineError(f"{name} has the dtype {code}, which Paceline cannot read.")
    return _DTYPES[code]
