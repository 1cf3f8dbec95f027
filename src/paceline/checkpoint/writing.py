"""Writing a checkpoint: every process its own files, and then the main one the manifest."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import torch.distributed as dist

from paceline.checkpoint.commit import Commit
from paceline.checkpoint.draft import Draft
from paceline.checkpoint.manifest import PENDING
from paceline.checkpoint.series import Series
from paceline.checkpoint.storage import Folder, failing_as
from paceline.checkpoint.threads import THREADS, for_each_file
from paceline.config.errors import PacelineError
from paceline.runtime.world import World
from paceline.tensors import weights

T = TypeVar("T")

_FILE_BYTES = (32 * 2**20, 2**30)


def write(world: World, draft: Draft, target: Folder | Series, group: dist.ProcessGroup | None = None) -> str:
    """Return where the checkpoint is. A failure on any process is raised on all, and leaves the old checkpoint."""
    root = target.folder if isinstance(target, Series) else target
    commit: Commit | None = None

    def on_all(step: Callable[[], T]) -> list[T]:
        return world.exchange_result("save_state", failing_as(f"Could not save a checkpoint in {root}")(step), group)

    def begin() -> tuple[str | None, str] | None:
        nonlocal commit
        if world.rank > 0:
            return None
        name = target.next_name() if isinstance(target, Series) else None
        commit = Commit(root / name if name else root)
        commit.begin()
        return name, commit.data

    def finish() -> None:
        if commit is not None:
            commit.finish(_content(draft, reports))
            _tidy(commit, target)

    try:
        name, data = on_all(begin)[0]  # type: ignore[misc]
        folder = root / name if name else root
        reports = on_all(lambda: _write_files(world.rank, draft, folder, data))
        on_all(finish)
    except BaseException:
        if commit is not None:
            with suppress(Exception):  # the first failure is the one to report, and the next save tidies up
                commit.abandon()
        raise
    return folder.location


def _write_files(rank: int, draft: Draft, folder: Folder, data: str) -> dict[str, Any]:
    try:
        folder.size(data + PENDING)
    except FileNotFoundError:
        raise PacelineError(
            f"{folder} is not the folder that the main process sees there. Save to a shared file system or a URL."
        ) from None
    share = sum(tensor.nbytes for tensor in draft.tensors.values()) // (2 * THREADS)
    groups = weights.into_files(draft.tensors, min(max(share, _FILE_BYTES[0]), _FILE_BYTES[1]))
    files = {f"{data}/{rank}-{number}.safetensors": group for number, group in enumerate(groups)}
    written = for_each_file(lambda name: folder.write(name, weights.file_pieces(files[name])), files)
    table: dict[str, Any] = {name: entry | {"parts": []} for name, entry in draft.table.items()}
    for file, group in files.items():
        for name in group:
            table[name]["parts"].append(
                {"file": file} | ({"offset": draft.offsets[name]} if name in draft.offsets else {})
            )
    return {"files": dict(zip(files, written, strict=True)), "tensors": table, "own": draft.own}


def _content(draft: Draft, reports: list[dict[str, Any]]) -> dict[str, Any]:
    table: dict[str, dict[str, Any]] = {}
    for report in reports:
        for name, entry in report["tensors"].items():
            if table.setdefault(name, entry) is not entry:
                table[name]["parts"] += entry["parts"]
    return {
        "files": {name: file for report in reports for name, file in report["files"].items()},
        "tensors": table,
        "shared": draft.shared,
        "own": [report["own"] for report in reports],
    }


def _tidy(commit: Commit, target: Folder | Series) -> None:
    try:
        with failing_as(f"The checkpoint in {commit.folder} is saved, but an older one could not be removed"):
            commit.remove_earlier()
            if isinstance(target, Series):
                target.prune()
    except PacelineError as error:
        warnings.warn(str(error), stacklevel=1)
