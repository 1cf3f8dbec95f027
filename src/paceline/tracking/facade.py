"""The methods for watching a run that both Accelerators have."""

import os
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

import torch

from paceline.tracking.profiling import choose_folder, profiling
from paceline.tracking.trackers import Trackers

if TYPE_CHECKING:
    from paceline.tracking.progress import Progress

T = TypeVar("T")


class _InJob(Protocol):
    @property
    def process_index(self) -> int: ...
    @property
    def project_dir(self) -> Any: ...


class Tracking:
    _trackers: Trackers

    @property
    def trackers(self) -> list[Any]:
        """Those that are running: none, except on the main process."""
        return self._trackers.running

    def init_trackers(
        self, project_name: str, config: Any = None, init_kwargs: Mapping[str, Any] | None = None
    ) -> None:
        """Start those of `log_with`. `init_kwargs` has each client's own arguments, under its name."""
        self._trackers.start(project_name, config, init_kwargs)

    def log(
        self, values: Mapping[str, Any], step: int | None = None, log_kwargs: Mapping[str, Any] | None = None
    ) -> None:
        """Record the main process's values. A tensor on a GPU is written once it is ready."""
        self._trackers.log(values, step, log_kwargs)

    def get_tracker(self, name: str, unwrap: bool = False) -> Any:
        """With `unwrap`, the client's own object. On other processes, one that does nothing."""
        return self._trackers.get(name, unwrap)

    def progress(
        self: _InJob, loader: Iterable[T], description: str | None = None, *, every: float = 10.0
    ) -> "Progress[T]":
        """The loader's batches, with one bar for the job. Without a terminal, a line each `every` seconds."""
        from paceline.tracking.progress import Progress  # other scripts need not import tqdm

        return Progress(loader, description, every, is_shown=self.process_index == 0)

    def profile(
        self: _InJob, folder: str | os.PathLike[str] | None = None, **options: Any
    ) -> AbstractContextManager[torch.profiler.profile]:
        """`torch.profiler.profile(**options)`, with each process's trace in `folder` or `<project_dir>/profiles`."""
        return profiling(self.process_index, choose_folder(folder, self.project_dir), **options)
