"""Folders that may be behind an fsspec URL."""

from typing import Any


def open_folder(location: str) -> tuple[Any, str]:
    """The file system, and the folder's path in it, ready for writing."""
    import fsspec

    system, path = fsspec.url_to_fs(location)
    if not system.async_impl:  # where it would make a mistyped bucket
        system.makedirs(path, exist_ok=True)
    return system, path.rstrip("/")
