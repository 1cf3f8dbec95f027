"""torch's profiler, with a trace for each process."""

import inspect
import itertools
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from paceline.config import kinds
from paceline.config.errors import PacelineError, suggest
from paceline.tracking.remote import open_folder


def choose_folder(folder: object, project_dir: str | None) -> str:
    if folder is not None:
        return str(kinds.LOCATION.read(folder, "The folder for profile"))
    return "profiles" if project_dir is None else f"{project_dir.rstrip('/')}/profiles"


@contextmanager
def profiling(
    rank: int, folder: str | Path | None, on_trace_ready: Callable[[Any], None] | None = None, **options: Any
) -> Iterator[torch.profiler.profile]:
    """Writes `profile_<rank>.json`, and for each later cycle of a schedule `profile_<rank>_<cycle>.json`."""
    known = inspect.signature(torch.profiler.profile).parameters
    for name in options.keys() - known.keys():
        raise PacelineError(f"{name} is not an option of torch.profiler.profile.{suggest(name, known)}")
    cycles, store = itertools.count(), None if folder is None else _open(str(folder))

    def export(profiler: torch.profiler.profile) -> None:
        if store is not None:
            cycle = next(cycles)
            # torch writes only to a local path, and says nothing when it cannot.
            with tempfile.TemporaryDirectory() as scratch:
                trace = Path(scratch, f"profile_{rank}{f'_{cycle}' * bool(cycle)}.json")
                profiler.export_chrome_trace(str(trace))
                store(trace)
        if on_trace_ready:
            on_trace_ready(profiler)

    with torch.profiler.profile(on_trace_ready=export, **options) as profiler:
        yield profiler


def _open(folder: str) -> Callable[[Path], None]:
    """Returns what copies a file into the folder."""
    with _writing_in(folder):
        system, path = open_folder(folder)

    def store(file: Path) -> None:
        with _writing_in(folder):
            system.put_file(str(file), f"{path}/{file.name}")

    return store


@contextmanager
def _writing_in(folder: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each store's client has error types of its own
        raise PacelineError(f"Cannot write a profile in {folder}: {type(error).__name__}: {error}") from error
