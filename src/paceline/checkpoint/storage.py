"""A folder on a local disk or behind an fsspec URL, with the few operations that a safe commit needs."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import xxhash

from paceline.checkpoint import disk
from paceline.config.errors import PacelineError

_BLOCK_BYTES = 2**20  # hashed and written while it is in the cache


class Folder(ABC):
    location: str
    """The absolute path or the URL."""

    @abstractmethod
    def __truediv__(self, name: str) -> "Folder": ...

    @abstractmethod
    def names(self) -> list[str]:
        """What the folder holds. Nothing, if there is no such folder."""

    @abstractmethod
    def size(self, name: str) -> int: ...

    @abstractmethod
    def open(self, name: str) -> BinaryIO: ...

    @abstractmethod
    def make(self) -> None: ...

    @abstractmethod
    def replace(self, name: str, target: str) -> None:
        """Rename a file, so that `target` is at every moment the old file or the new one."""

    @abstractmethod
    def remove(self, name: str) -> None:
        """Remove a file, if it is there."""

    @abstractmethod
    def remove_if_empty(self) -> None: ...

    @abstractmethod
    def sync(self) -> None:
        """Make the folder's list of names durable."""

    @abstractmethod
    def _create(self, name: str) -> AbstractContextManager[BinaryIO]: ...

    def read(self, name: str) -> bytes:
        with self.open(name) as file:
            return file.read()

    def write(self, name: str, pieces: Iterable[bytes | memoryview]) -> dict[str, Any]:
        """Write a file durably, and return its size and checksum."""
        digest, size = xxhash.xxh3_64(), 0
        with self._create(name) as file:
            for piece in pieces:
                for start in range(0, len(piece), _BLOCK_BYTES):
                    block = piece[start : start + _BLOCK_BYTES]
                    digest.update(block)
                    file.write(block)
                size += len(piece)
        return {"bytes": size, "xxh3": digest.hexdigest()}

    def checksum(self, name: str, copy: BinaryIO | None = None) -> str:
        digest, buffer = xxhash.xxh3_64(), memoryview(bytearray(_BLOCK_BYTES))
        with self.open(name) as file:
            while length := file.readinto(buffer):  # type: ignore[attr-defined]
                digest.update(buffer[:length])
                if copy is not None:
                    copy.write(buffer[:length])
        return digest.hexdigest()


class LocalFolder(Folder):
    def __init__(self, path: Path) -> None:
        self.path, self.location = path, str(path)

    def __str__(self) -> str:
        return self.location

    def __truediv__(self, name: str) -> "LocalFolder":
        return LocalFolder(self.path / name)

    def names(self) -> list[str]:
        try:
            return [each.name for each in self.path.iterdir()]
        except (FileNotFoundError, NotADirectoryError):
            return []

    def size(self, name: str) -> int:
        return (self.path / name).stat().st_size

    def open(self, name: str) -> BinaryIO:
        return (self.path / name).open("rb")

    def make(self) -> None:
        new = [each for each in (self.path, *self.path.parents) if not each.exists()]
        self.path.mkdir(parents=True, exist_ok=True)
        for each in new:
            LocalFolder(each.parent).sync()

    def replace(self, name: str, target: str) -> None:
        (self.path / name).replace(self.path / target)

    def remove(self, name: str) -> None:
        (self.path / name).unlink(missing_ok=True)

    def remove_if_empty(self) -> None:
        with suppress(OSError):
            self.path.rmdir()

    def sync(self) -> None:
        disk.sync(self.path)

    @contextmanager
    def _create(self, name: str) -> Iterator[BinaryIO]:
        with (self.path / name).open("wb", buffering=_BLOCK_BYTES // 4) as file:
            yield file
            file.flush()
            disk.sync_open(file.fileno())


class RemoteFolder(Folder):
    """It calls only fsspec's one-file methods, since the others read `[` and `*` in a name as a pattern."""

    def __init__(self, location: str, system: Any, path: str) -> None:
        self.location, self._system, self._path = location.rstrip("/"), system, path.rstrip("/")
        self._is_object_store = system.async_impl

    def __str__(self) -> str:
        return str(self._system.unstrip_protocol(self._path))  # without any password

    def __truediv__(self, name: str) -> "RemoteFolder":
        return type(self)(f"{self.location}/{name}", self._system, self._at(name))

    def names(self) -> list[str]:
        self._system.invalidate_cache()
        try:
            paths = [each.rstrip("/") for each in self._system.ls(self._path, detail=False)]
        except FileNotFoundError:
            return []
        return [path.rpartition("/")[2] for path in paths if path != self._path]

    def size(self, name: str) -> int:
        self._system.invalidate_cache()
        return int(self._system.size(self._at(name)))

    def open(self, name: str) -> BinaryIO:
        self._system.invalidate_cache()
        file: BinaryIO = self._system.open(self._at(name), "rb")
        return file

    def make(self) -> None:
        if not self._is_object_store:  # where it would make a mistyped bucket
            self._system.makedirs(self._path, exist_ok=True)

    def replace(self, name: str, target: str) -> None:
        if self._is_object_store:
            self._copy(name, target)
            self.remove(name)
        else:
            self._system.mv(self._at(name), self._at(target))
            if name in self.names():  # as WebHDFS leaves it, with no error
                raise PacelineError(f"{self} cannot replace {target} in one step. Save to a new folder.")

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self._system.rm_file(self._at(name))

    def remove_if_empty(self) -> None:
        """Some object stores have real folders too. A data folder that stayed there would count as damage."""
        with suppress(OSError):
            if not self.names():  # Arrow's `rmdir`, as on HDFS, takes the contents too
                self._remove_empty()

    def sync(self) -> None:
        """A store has an object for good once its upload has returned."""

    def _create(self, name: str) -> AbstractContextManager[BinaryIO]:
        file: BinaryIO = self._system.open(self._at(name), "wb")
        return file

    def _copy(self, name: str, target: str) -> None:
        self._system.cp_file(self._at(name), self._at(target))

    def _remove_empty(self) -> None:
        self._system.rmdir(self._path)

    def _at(self, name: str) -> str:
        return f"{self._path}/{name}"


class AzureFolder(RemoteFolder):
    def _copy(self, name: str, target: str) -> None:
        """adlfs only starts a copy. Its target is empty until it ends, and stays so if the source goes first."""
        with self._create(target) as file:
            try:
                self.checksum(name, copy=file)
            except BaseException:
                file.closed = True  # type: ignore[misc]  # closing would commit the part that has arrived
                raise

    def _remove_empty(self) -> None:
        self._system.rm_file(self._path)  # its `rmdir` is for containers alone


def folder_at(location: object) -> Folder:
    if not isinstance(location, str | os.PathLike) or not (text := os.fsdecode(location)).strip() or "\0" in text:
        raise PacelineError(f"A folder must be given as a path or a URL, but this is {location!r}.")
    if "://" not in text or text.startswith("file://"):
        return LocalFolder(Path(text.removeprefix("file://")).expanduser().absolute())
    import fsspec

    scheme = text.partition("://")[0]
    try:
        # Without the slash, gcsfs takes `run#1` for a version of `run`.
        system, path = fsspec.url_to_fs(text + "/" * (scheme in ("gs", "gcs")))
    except (ImportError, ValueError) as error:
        advice = " Run: pip install 'paceline[s3]'" * (scheme == "s3" and isinstance(error, ImportError))
        raise PacelineError(f"Cannot use a {scheme}:// folder: {str(error).rstrip('.')}.{advice}") from error
    return (AzureFolder if "abfs" in system.protocol else RemoteFolder)(text, system, path)


@contextmanager
def failing_as(what: str) -> Iterator[None]:
    """Turn any error into one that can be told to all processes. Each store's client has error types of its own."""
    try:
        yield
    except PacelineError:
        raise
    except Exception as error:
        raise PacelineError(f"{what}: {type(error).__name__}: {error}") from error
