"""Replacing and removing checkpoints so that a crash at any moment leaves a whole one. The main process does this.

Each save writes into a new data folder, beside a pending file. The manifest is written to that file, and renaming
it is the commit. Nothing that the old manifest names is touched before then.
"""

import secrets
from collections.abc import Iterable
from typing import Any

from paceline.checkpoint import manifest
from paceline.checkpoint.manifest import DATA_FILE, DATA_FOLDER, PENDING
from paceline.checkpoint.storage import Folder, LocalFolder
from paceline.config.errors import PacelineError


class Commit:
    def __init__(self, folder: Folder) -> None:
        self.folder, self.data = folder, f"paceline-{secrets.token_hex(8)}"
        self._earlier: set[str] = set()

    def begin(self) -> None:
        folder = self.folder
        folder.make()
        names = folder.names()
        self._earlier = data_folders(names)
        # What crashed saves have left may be just the room that this one needs.
        unfinished = {name for name in self._earlier if name + PENDING in names}
        _remove_unused(folder, self._earlier if manifest.NAME in names and len(self._earlier) > 1 else unfinished)
        folder.write(self.data + PENDING, [])
        (folder / self.data).make()

    def finish(self, content: dict[str, Any]) -> None:
        folder = self.folder
        for name, file in content["files"].items():
            if (size := folder.size(name)) != file["bytes"]:
                raise PacelineError(f"{folder / name} has {size} of its {file['bytes']} bytes.")
        (folder / self.data).sync()
        folder.write(self.data + PENDING, [manifest.dump(content)])
        folder.replace(self.data + PENDING, manifest.NAME)
        folder.sync()

    def remove_earlier(self) -> None:
        _remove_unused(self.folder, self._earlier)

    def abandon(self) -> None:
        _remove_unused(self.folder, [self.data])


def data_folders(names: Iterable[str]) -> set[str]:
    return set(filter(DATA_FOLDER.fullmatch, (name.removesuffix(PENDING) for name in names)))


def remove_checkpoint(folder: Folder) -> None:
    """Remove what Paceline wrote. A crash halfway leaves a folder that counts as unfinished, not as damaged."""
    names = folder.names()
    if (data := data_folders(names)) and not _is_link(folder):
        if manifest.NAME in names:
            for name in data:
                folder.write(name + PENDING, [])
            folder.remove(manifest.NAME)
        _remove_unused(folder, data)
        folder.remove_if_empty()


def _is_link(folder: Folder) -> bool:
    """What a link points to is another run's."""
    return isinstance(folder, LocalFolder) and folder.path.is_symlink()


def _remove_unused(folder: Folder, data: Iterable[str]) -> None:
    if not data:
        return
    # Searched and not parsed, so that even a damaged manifest protects its files.
    in_use = folder.read(manifest.NAME) if manifest.NAME in folder.names() else b""
    for name in data:
        inner = folder / name
        if name.encode() not in in_use and not _is_link(inner):
            for file in filter(DATA_FILE.fullmatch, inner.names()):
                inner.remove(file)
            inner.remove_if_empty()
        folder.remove(name + PENDING)
