"""Opening a checkpoint: every byte is verified, by one process or another, before any of it is used."""

import errno
import math
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial, reduce
from operator import getitem
from pathlib import Path
from typing import Any, Protocol, TypeVar

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from paceline.checkpoint import codec, foreign, manifest
from paceline.checkpoint.manifest import DamageError, damage
from paceline.checkpoint.memory import in_huge_pages
from paceline.checkpoint.series import was_committed
from paceline.checkpoint.shards import Parts
from paceline.checkpoint.storage import Folder, LocalFolder, failing_as
from paceline.checkpoint.threads import for_each_file
from paceline.config.errors import PacelineError, require_same
from paceline.runtime.world import World
from paceline.tensors.weights import DTYPES

T = TypeVar("T")


class Saved(Protocol):
    """A checkpoint's state, by the keys that it was saved under."""

    processes: int
    is_foreign: bool

    def state(self, *path: str | int, on_cpu: bool = False) -> Any:
        """The value under `path`, which begins with "shared", or with "own" and a rank."""

    def weights(self, *path: str | int) -> dict[str, Any]:
        """A module's `state_dict`, with each tensor left on disk as `Parts`."""


class Checkpoint:
    is_foreign = False

    def __init__(self, folder: Folder, content: dict[str, Any], files: Path, device: torch.device) -> None:
        self.processes = len(content["own"])
        self._folder, self._content, self._device = folder, content, device
        self._open = cache(lambda name: safe_open(files / name, "pt"))
        self._copies: dict[str, Tensor] = {}

    def state(self, *path: str | int, on_cpu: bool = False) -> Any:
        with self._decoding():
            return codec.decode(self._node(path), partial(self._copy, on_cpu=on_cpu))

    def weights(self, *path: str | int) -> dict[str, Any]:
        with self._decoding():
            return {
                key: self._parts(node) if codec.is_tensor(node) else codec.decode(node, self._copy)
                for key, node in self._node(path).items()
            }

    def _node(self, path: tuple[Any, ...]) -> Any:
        return reduce(getitem, path, self._content)

    def _parts(self, node: dict[str, Any]) -> Parts:
        entry = self._content["tensors"][node["name"]]
        dtype, shape, blocks = codec.named_dtype(entry["dtype"]), torch.Size(entry["shape"]), []
        for part in entry["parts"]:
            if part["file"] not in self._content["files"]:
                raise ValueError(f"{part['file']!r} is outside the checkpoint's files")
            block = self._open(part["file"]).get_tensor(node["name"])
            block = block if dtype in DTYPES else block.view(dtype).squeeze(-1)
            blocks.append((part.get("offset", (0,) * len(shape)), block))
        fits = len(blocks) != 1 or blocks[0][1].shape == shape
        if not fits or sum(block.numel() for _, block in blocks if block.dtype == dtype) != math.prod(shape):
            raise ValueError(f"the parts of {node['name']} do not make a {dtype} tensor of shape {tuple(shape)}")
        return Parts(shape, dtype, blocks)

    def _copy(self, node: dict[str, Any], on_cpu: bool = False) -> Tensor:
        if node["name"] not in self._copies:
            stored = self._parts(node).whole()
            like = stored.to("meta").as_strided(stored.shape, node["strides"]) if "strides" in node else stored
            device = self._device if node.get("on_device") and not on_cpu else "cpu"
            self._copies[node["name"]] = in_huge_pages(torch.empty_like(like, device=device)).copy_(stored)
        copy, trains = self._copies[node["name"]], node.get("requires_grad", False)
        if node.get("is_parameter"):
            return torch.nn.Parameter(copy, trains)
        return copy.detach().requires_grad_() if trains else copy

    @contextmanager
    def _decoding(self) -> Iterator[None]:
        try:
            yield
        except (LookupError, TypeError, ValueError, AttributeError, RecursionError, SafetensorError) as error:
            raise damage(self._folder, manifest.NAME, f"does not describe its files ({error!r})") from error


@contextmanager
def opened(world: World, folder: Folder, device: torch.device) -> Iterator[Saved]:
    """All processes get the checkpoint, or the same error."""
    names: list[str] = []
    content: dict[str, Any] = {}

    def look() -> str:
        names.extend(folder.names())
        if manifest.NAME in names:
            content.update(manifest.read(folder))
            return f"a checkpoint in {next(iter(content['files']), '').partition('/')[0]}"
        if was_committed(names):
            raise damage(folder, manifest.NAME, "is missing")
        if not foreign.is_accelerates(names):
            raise PacelineError(f"There is no checkpoint in {folder}.{_hint(names)}")
        return "a checkpoint of Accelerate's"

    require_same(f"what is in {folder}", _on_all(world, folder, look), "Is another job saving there?")
    with ExitStack() as stack:
        is_local = isinstance(folder, LocalFolder)
        local = Path(folder.location) if is_local else stack.enter_context(_host_folder(world))
        files = content["files"] if content else {} if is_local else dict.fromkeys(filter(foreign.is_file, names))
        rank, size = (world.rank, world.size) if is_local else (world.placement.local_rank, world.placement.local_size)

        def verify() -> None:
            own = _share_of(files, rank, size, len(content.get("own", ())))
            for_each_file(lambda name: _verify(folder, name, files[name], None if is_local else local), own)

        _on_all(world, folder, verify)
        if content:
            yield Checkpoint(folder, content, local, device)
        else:
            read: list[Saved] = []
            _on_all(world, folder, lambda: read.append(foreign.AccelerateFolder(folder, local)))
            yield read[0]


def _on_all(world: World, folder: Folder, step: Callable[[], T]) -> list[T]:
    """Like `exchange_result`, but damage is still told apart from other failures."""

    @failing_as(f"Could not read the checkpoint in {folder}")
    def attempt() -> T | DamageError:
        try:
            return step()
        except DamageError as error:
            return error

    results = world.exchange_result("load_state", attempt)
    for result in results:
        if isinstance(result, DamageError):
            raise result
    return results  # type: ignore[return-value]


def _share_of(files: dict[str, Any], rank: int, size: int, writers: int) -> list[str]:
    """On as many processes as saved, each verifies what it wrote, which is what it needs of a sharded model."""
    if size == writers:
        return [name for name in files if int(name.partition("/")[2].partition("-")[0]) % size == rank]
    return sorted(files)[rank::size]


def _verify(folder: Folder, name: str, expected: dict[str, Any] | None, copy_into: Path | None) -> None:
    try:
        if expected and (size := folder.size(name)) != expected["bytes"]:
            raise damage(folder, name, f"has {size} bytes, not {expected['bytes']}")
        if expected and not expected["bytes"]:  # as a pipe or a device has, which would never end
            raise damage(folder, name, "is empty")
        if copy_into is None:
            checksum = folder.checksum(name)
        else:
            (copy_into / name).parent.mkdir(exist_ok=True)
            with (copy_into / name).open("wb") as copy:
                checksum = folder.checksum(name, copy)
    except FileNotFoundError:
        raise damage(folder, name, "is missing") from None
    except OSError as error:
        if error.errno == errno.EIO and copy_into is None:
            raise damage(folder, name, f"cannot be read from the disk ({error})") from error
        raise
    if expected and checksum != expected["xxh3"]:
        raise damage(folder, name, "does not match its checksum")


@contextmanager
def _host_folder(world: World) -> Iterator[Path]:
    """A temporary folder that the processes of a machine share, so that each file is downloaded there once."""
    with ExitStack() as stack:
        leads = world.placement.local_rank == 0
        own = stack.enter_context(tempfile.TemporaryDirectory(prefix="paceline-")) if leads else ""
        yield Path(world.exchange("load_state", own)[world.rank - world.placement.local_rank])


def _hint(names: list[str]) -> str:
    if any(name == "checkpoints" or name.startswith("checkpoint_") for name in names):
        return " Name one of the checkpoints below it, or set project_dir and call load_state() for the newest."
    if any(name.endswith(manifest.PENDING) for name in names):
        return " A save began there, but never finished."
    return " It holds only a model's weights." if any(name.endswith(".safetensors") for name in names) else ""
