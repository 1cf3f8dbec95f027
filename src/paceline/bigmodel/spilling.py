"""Putting tensors on disk that no file has as they are needed."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

from paceline.config import kinds
from paceline.config.errors import PacelineError
from paceline.config.system import IS_WINDOWS
from paceline.tensors import mapped, weights

_ALIGNMENT = 64
_FILE_BYTES = 2**30
_USUAL_FOLDER = tempfile.gettempdir() if IS_WINDOWS else "/var/tmp"  # /tmp may be in memory


class Spill:
    """Its files have no names, so they replace nothing, and nothing is left behind however the process ends."""

    def __init__(self, folder: Any) -> None:
        self._folder = Path(_USUAL_FOLDER if folder is None else kinds.PATH.read(folder, "The offload folder"))
        self._open: tuple[IO[bytes], mapped.Mapping] | None = None
        self._end = 0
        if folder is not None:  # before the model changes
            with self._writing():
                self._with_room(0)

    def put(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        """A mapped copy, made a part at a time."""
        size = tensor.numel() * dtype.itemsize
        with self._writing():
            file, mapping = self._with_room(size)
            file.seek(start := self._end)
            for part in mapped.in_parts(tensor.detach()):
                file.writelines(weights.pieces(part.to(dtype)))
            file.flush()
        self._end += size + -size % _ALIGNMENT
        mapping.accept_changes()
        return mapping.tensor(start, dtype, tensor.shape, None)

    def close(self) -> None:
        if self._open:
            self._open[0].close()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise PacelineError(f"Weights cannot be written in {self._folder}: {error.strerror}.") from error

    def _with_room(self, size: int) -> tuple[IO[bytes], mapped.Mapping]:
        if self._open is None or self._end + size > len(self._open[1]):
            self.close()
            self._folder.expanduser().mkdir(parents=True, exist_ok=True)
            file = tempfile.TemporaryFile(dir=self._folder.expanduser())  # noqa: SIM115
            file.truncate(max(size, _FILE_BYTES))  # which takes no room until it is written
            self._open, self._end = (file, mapped.Mapping(file, f"A file in {self._folder}")), 0
        return self._open
