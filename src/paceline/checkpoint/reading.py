"""Opening a checkpoint: every byte is verified, by one process or another, before any of it is used."""

import errno
import socket
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch

from paceline.checkpoint import disk, foreign, manifest, publishing
from paceline.checkpoint.manifest import DamageError, damage
from paceline.checkpoint.saved import Checkpoint, Saved
from paceline.checkpoint.series import holds_checkpoint, was_committed
from paceline.checkpoint.storage import Folder, LocalFolder, failing_as
from paceline.checkpoint.threads import for_each_file
from paceline.config.errors import PacelineError, require_same
from paceline.runtime.team import Team
from paceline.runtime.world import World

T = TypeVar("T")


@contextmanager
def opened(world: World, folder: Folder, device: torch.device, needed: str | None) -> Iterator[Saved]:
    """All processes get the checkpoint, or the same error. `needed` is a shared key that is sure to be copied."""
    names, found = _look(world, folder)
    content: dict[str, Any] = {} if found.get("format") == 2 else found
    is_local = isinstance(folder, LocalFolder)
    with _local_place(world, folder) as (local, rank, size):
        files = content["files"] if content else {} if is_local else dict.fromkeys(filter(foreign.is_file, names))
        checkpoint = Checkpoint(folder, content, local, device) if content else None
        reserve = partial(checkpoint.reserve, needed) if checkpoint and needed else None

        def verify() -> None:
            own = _share_of(files, rank, size, len(content.get("own", ())))
            for_each_file(lambda name: _verify(folder, name, files[name], None if is_local else local), own, reserve)

        on_all(world, folder, verify)
        if checkpoint is not None:
            yield checkpoint
        else:
            read: list[Saved] = []
            on_all(world, folder, lambda: read.append(_read_named(folder, LocalFolder(local), found)))
            yield read[0]


def _look(world: World, folder: Folder) -> tuple[list[str], dict[str, Any]]:
    """The folder's names and its manifest, which is empty for Accelerate's. All must see the same checkpoint."""
    names: list[str] = []
    found: dict[str, Any] = {}

    def describe() -> str:
        names.extend(folder.names())
        if manifest.NAME not in names:
            require_accelerates(folder, names)
            return "a checkpoint of Accelerate's"
        found.update(manifest.read(folder))
        if found["format"] == 2:
            return f"the drop-in's checkpoint {found['data']}"
        for name in _share_of(found["files"], world.rank, world.size, 0):
            _check_size(folder, name, found["files"][name]["bytes"])
        return f"a checkpoint in {next(iter(found['files']), '').partition('/')[0]}"

    require_same(f"what is in {folder}", on_all(world, folder, describe), "Is another job saving there?")
    return names, found


@contextmanager
def _local_place(world: World, folder: Folder) -> Iterator[tuple[Path, int, int]]:
    """Where the files are read from, this process's rank among those that share that place, and their number."""
    if isinstance(folder, LocalFolder):
        yield Path(folder.location), world.rank, world.size
        return
    with _host_folder(world) as local:
        places = world.exchange("load_state", (socket.gethostname(), local))
        yield local, places[: world.rank].count(places[world.rank]), places.count(places[world.rank])


def require_accelerates(folder: Folder, names: list[str]) -> None:
    """Of a folder that has no manifest."""
    if was_committed(names):
        raise damage(folder, manifest.NAME, "is missing")
    if not holds_checkpoint(names):
        raise PacelineError(f"There is no checkpoint in {folder}.{_hint(names)}")


def _read_named(folder: Folder, local: LocalFolder, published: dict[str, Any]) -> Saved:
    if not published:
        return foreign.AccelerateFolder(folder, local.path)
    with disk.locked(local.path, is_exclusive=False):
        publishing.settle(local)
        publishing.verify(local, published["files"], filter(foreign.is_file, published["files"]))
        return foreign.AccelerateFolder(folder, local.path, [*published["files"], *published["others"]])


def on_all(team: Team, folder: Folder, step: Callable[[], T]) -> list[T]:
    """Like `exchange_result`, but damage is still told apart from other failures."""

    @failing_as(f"Could not read the checkpoint in {folder}")
    def attempt() -> T | DamageError:
        try:
            return step()
        except DamageError as error:
            return error

    results = team.exchange_result("load_state", attempt)
    for result in results:
        if isinstance(result, DamageError):
            raise result
    return results  # type: ignore[return-value]


def _share_of(files: dict[str, Any], rank: int, size: int, writers: int) -> list[str]:
    """On as many processes as saved, each verifies what it wrote, which is what it needs of a sharded model."""
    if size == writers:
        return [name for name in files if int(name.partition("/")[2].partition("-")[0]) % size == rank]
    return sorted(files)[rank::size]


def _check_size(folder: Folder, name: str, expected: int) -> None:
    try:
        size = folder.size(name)
    except FileNotFoundError:
        raise damage(folder, name, "is missing") from None
    if size != expected or not size:  # a pipe or a device has no size, and would never end
        raise damage(folder, name, f"has {size} bytes, not {expected}" if size else "is empty")


def _verify(folder: Folder, name: str, expected: dict[str, Any] | None, copy_into: Path | None) -> None:
    if copy_into is not None:
        (copy_into / name).parent.mkdir(exist_ok=True)
        with (copy_into / name).open("wb") as copy:
            checksum = folder.checksum(name, copy)
    else:
        try:
            checksum = folder.checksum(name)
        except OSError as error:
            if error.errno != errno.EIO:
                raise
            raise damage(folder, name, f"cannot be read from the disk ({error})") from error
    if expected and checksum != expected["xxh3"]:
        raise damage(folder, name, "does not match its checksum")


@contextmanager
def _host_folder(world: World) -> Iterator[Path]:
    """A temporary folder that the processes of a machine share, so that each file is downloaded there once."""
    with ExitStack() as stack:
        first = world.machines_first("load_state")
        own = stack.enter_context(tempfile.TemporaryDirectory(prefix="paceline-")) if world.rank == first else ""
        yield Path(world.exchange("load_state", own)[first])


def _hint(names: list[str]) -> str:
    if any(name == "checkpoints" or name.startswith("checkpoint_") for name in names):
        return " Name one of the checkpoints below it, or set project_dir and call load_state() for the newest."
    if any(name.endswith(manifest.PENDING) for name in names):
        return " A save began there, but never finished."
    return " It holds only a model's weights." if any(name.endswith(".safetensors") for name in names) else ""
