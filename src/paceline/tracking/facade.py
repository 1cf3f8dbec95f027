"""The methods for trackers that both Accelerators have."""

from collections.abc import Mapping
from typing import Any

from paceline.tracking.trackers import Trackers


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
