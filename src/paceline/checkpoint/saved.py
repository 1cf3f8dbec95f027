"""The state in a verified checkpoint, read from its files as it is asked for."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial, reduce
from operator import getitem
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from paceline.checkpoint import codec, manifest
from paceline.checkpoint.manifest import damage
from paceline.checkpoint.memory import LEAST_BYTES, Pages
from paceline.checkpoint.shards import Parts
from paceline.checkpoint.storage import Folder
from paceline.tensors.weights import DTYPES


class Saved(Protocol):
    """A checkpoint's state, by the keys that it was saved under."""

    processes: int
    is_foreign: bool

    def state(self, *path: str | int, on_cpu: bool = False) -> Any:
        """The value under `path`, which begins with "shared", or with "own" and a rank."""

    def unread(self, *path: str | int) -> Any:
        """Like `state`, but tensors may be left on disk as `Parts`."""

    def weights(self, *path: str | int) -> dict[str, Any]:
        """A module's `state_dict`, with each tensor left on disk as `Parts`."""


class Checkpoint:
    is_foreign = False

    def __init__(self, folder: Folder, content: dict[str, Any], files: Path, device: torch.device) -> None:
        self._folder, self._content, self._device = folder, content, device
        with self._decoding():
            self.processes = len(content["own"])
            # Only a job that splits its model, or compresses its gradients, writes these.
            usual = {"gradients": {}, "powersgd": {}, "data_ranks": list(range(self.processes))}
            content["shared"] = usual | content["shared"]
            content["own"][0].setdefault("trackers", None)
        self._open = cache(lambda name: safe_open(files / name, "pt"))
        self._copies: dict[str, Tensor] = {}
        self._reserved: dict[str, Tensor] = {}
        self._pages = Pages()

    def reserve(self, key: str) -> None:
        """Get the memory for the tensors under a shared key, which takes about as long as reading them."""
        with self._decoding():
            room = sum(file["bytes"] for file in self._content["files"].values())
            for name, entry in self._content["tensors"].items():
                if name.startswith(f"{key}/") and len(entry["parts"]) == 1:
                    dtype = codec.named_dtype(entry["dtype"])
                    if LEAST_BYTES <= (size := math.prod(entry["shape"]) * dtype.itemsize) <= room:
                        self._reserved[name] = self._pages.under(torch.empty(size, dtype=torch.uint8, device="cpu"))
                        room -= size

    def state(self, *path: str | int, on_cpu: bool = False) -> Any:
        with self._decoding():
            return codec.decode(self._node(path), partial(self._copy, on_cpu=on_cpu))

    def unread(self, *path: str | int) -> Any:
        with self._decoding():
            return codec.decode(self._node(path), partial(self._copy, on_cpu=True), self._parts)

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
            reserved = self._reserved.pop(node["name"], None)
            if reserved is not None and device == "cpu":
                empty = reserved.view(stored.dtype).as_strided(
                    stored.shape, torch.empty_like(like, device="meta").stride()
                )
            else:
                empty = self._pages.under(torch.empty_like(like, device=device))
            self._copies[node["name"]] = empty.copy_(stored)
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
