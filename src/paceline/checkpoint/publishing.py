"""Format 2: a checkpoint whose files have Accelerate's names, and so cannot be replaced by one rename.

A file that is in the manifest's data folder counts in place of the one outside. New files are committed there and
then moved out. Old ones that the script's hooks are about to overwrite are moved in first.
"""

import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import xxhash
from safetensors import SafetensorError
from safetensors.torch import load_file

from paceline.checkpoint import disk, manifest
from paceline.checkpoint.commit import data_folders
from paceline.checkpoint.manifest import PENDING, DamageError, damage
from paceline.checkpoint.storage import LocalFolder
from paceline.checkpoint.threads import for_each_file
from paceline.tensors import weights

Files = dict[str, dict[str, Any]]


class Publication:
    """One process makes it, holding the folder's lock."""

    def __init__(self, folder: LocalFolder) -> None:
        self.folder, self.data = folder, folder / f"paceline-{secrets.token_hex(8)}"
        self._earlier: dict[str, Any] = {}
        self._hooks_files: list[str] = []

    def begin(self) -> None:
        with suppress(DamageError):
            self._earlier = settle(self.folder)
        for name in data_folders(names := self.folder.names()) - {self._earlier.get("data")}:
            if name + PENDING in names:  # a save that crashed
                _remove_data(self.folder, name)
        self.folder.write(self.data.path.name + PENDING, [])
        self.data.make()

    @contextmanager
    def open_to_hooks(self) -> Iterator[None]:
        """Whatever is written in the folder meanwhile becomes part of the checkpoint."""
        root = self.folder.path
        _move(self._earlier.get("others", ()), root, root / self._earlier.get("data", ""))
        before = _stamps(root)
        yield
        self._hooks_files = [name for name, stamp in _stamps(root).items() if before.get(name) != stamp]
        for name in self._hooks_files:
            with suppress(FileNotFoundError):  # it may be another process's, on its way to another name
                disk.sync(root / name)

    def finish(self, files: Files, details: dict[str, Any]) -> None:
        folder, name = self.folder, self.data.path.name
        others = [each for each in self._hooks_files if each not in files]
        for path in {(self.data.path / each).parent for each in files}:
            LocalFolder(path).sync()
        content = {"format": 2, "data": name, "files": files, "others": others} | details
        folder.write(name + PENDING, [manifest.dump(content)])
        folder.replace(name + PENDING, manifest.NAME)
        folder.sync()
        settle(folder)
        for stale in self._earlier.get("files", {}).keys() - files.keys() - set(others):
            folder.remove(stale)
        kept = [each for each in self._earlier.get("others", ()) if not (folder.path / each).exists()]
        _move(kept, folder.path / self._earlier.get("data", ""), folder.path)
        for earlier in data_folders(folder.names()):
            _remove_data(folder, earlier)
        folder.sync()

    def abandon(self) -> None:
        if settle(self.folder).get("data") != self.data.path.name:
            _remove_data(self.folder, self.data.path.name)


def settle(folder: LocalFolder) -> dict[str, Any]:
    """Put each file under its own name, and return the manifest. Empty, unless there is one of this format.

    The caller must hold the folder's lock, or it could settle a save that is under way.
    """
    content = manifest.read(folder) if manifest.NAME in folder.names() else {}
    if content.get("format") != 2:
        return {}
    _move([*content["files"], *content["others"]], folder.path / content["data"], folder.path)
    return content


def seal(data: LocalFolder, names: Iterable[str]) -> Files:
    """Make files durable, and describe them."""

    def describe(name: str) -> dict[str, Any]:
        disk.sync(data.path / name)
        values = {"values": _values_mark(data.path / name)} if _is_model(name) else {}
        return {"bytes": data.size(name), "xxh3": data.checksum(name)} | values

    return dict(zip(names := list(names), for_each_file(describe, names), strict=True))


def verify(folder: LocalFolder, files: Files, names: Iterable[str]) -> None:
    def check(name: str) -> None:
        if not (folder.path / name).is_file():
            raise damage(folder, name, f"is missing{_IF_MEANT}")
        if folder.size(name) != files[name]["bytes"] or folder.checksum(name) != files[name]["xxh3"]:
            # Scripts often call save_pretrained on the same folder, which writes the same weights in another order.
            with suppress(SafetensorError):
                if _is_model(name) and _values_mark(folder.path / name) == files[name]["values"]:
                    return
            raise damage(folder, name, f"does not match its checksum{_IF_MEANT}")

    for_each_file(check, list(names))


def names_in(root: Path) -> list[str]:
    return sorted(each.relative_to(root).as_posix() for each in root.rglob("*") if each.is_file())


_IF_MEANT = f". If that is as you meant it, remove {manifest.NAME}"


def _is_model(name: str) -> bool:
    return name.endswith(".safetensors") and "/" not in name


def _values_mark(path: Path) -> str:
    digest = xxhash.xxh3_64()
    for name, tensor in sorted(load_file(path).items()):
        digest.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
        for piece in weights.pieces(tensor):
            digest.update(piece)
    return digest.hexdigest()


def _stamps(root: Path) -> dict[str, tuple[int, ...]]:
    stamps = {}
    for name in (each for each in names_in(root) if not each.startswith(("paceline-", "random_states_"))):
        with suppress(FileNotFoundError):
            status = (root / name).stat()
            stamps[name] = status.st_ino, status.st_size, status.st_mtime_ns
    return stamps  # type: ignore[return-value]


def _move(names: Iterable[str], source: Path, target: Path) -> None:
    for name in (each for each in names if (source / each).exists()):
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileNotFoundError):  # another reader was quicker
            (source / name).replace(target / name)


def _remove_data(folder: LocalFolder, name: str) -> None:
    shutil.rmtree(folder.path / name, ignore_errors=True)
    folder.remove(name + PENDING)
