"""The numbered checkpoints of a project."""

import re
from collections.abc import Callable, Iterator

from paceline.checkpoint import commit, foreign, manifest
from paceline.checkpoint.storage import Folder

_NAME = re.compile(r"checkpoint_([0-9]+)")


class Series:
    def __init__(self, project: Folder, keep: int | None) -> None:
        self.folder, self._keep = project / "checkpoints", keep
        self.damaged: set[str] = set()
        """Those that failed to load. They do not count among the ones to keep."""

    def next_name(self) -> str:
        for number, name in self._newest_first()[:1]:
            names = (self.folder / name).names()
            is_unfinished = commit.data_folders(names) and not holds_checkpoint(names)
            return name if is_unfinished else f"checkpoint_{number + 1}"
        return "checkpoint_0"

    def candidates(self) -> list[str]:
        return [name for _, name in self._newest_first() if holds_checkpoint((self.folder / name).names())]

    @staticmethod
    def number_of(name: str) -> int:
        return int(name.rpartition("_")[2])

    def prune(self) -> None:
        for name in self.surplus():
            commit.remove_checkpoint(self.folder / name)

    def surplus(self, is_counted: Callable[[list[str]], bool] = lambda names: manifest.NAME in names) -> Iterator[str]:
        kept = 0
        for _, name in self._newest_first() if self._keep is not None else []:
            if kept == self._keep:
                yield name
            elif name not in self.damaged and is_counted((self.folder / name).names()):
                kept += 1

    def _newest_first(self) -> list[tuple[int, str]]:
        matches = filter(None, map(_NAME.fullmatch, self.folder.names()))
        return sorted(((int(match[1]), match[0]) for match in matches), reverse=True)


def holds_checkpoint(names: list[str]) -> bool:
    """Whether a folder with these names has a checkpoint, whole or damaged. A save that never finished is none."""
    is_begun = commit.data_folders(names) and "random_states_0.pkl" not in names  # the drop-in's other processes
    return was_committed(names) or (foreign.is_accelerates(names) and not is_begun)


def was_committed(names: list[str]) -> bool:
    return manifest.NAME in names or any(name + manifest.PENDING not in names for name in commit.data_folders(names))
