"""Trackio. It finds a run by its name, so the name serves as the id."""

from collections.abc import Mapping
from typing import Any

from paceline.tracking.trackers.adapter import Adapter, new_id
from paceline.tracking.trackers.values import with_text_names


class TrackioTracker(Adapter):
    name = package = "trackio"
    has_current_run = True
    run = Adapter.tracker

    def _check(self) -> None:
        self._require_accepted(self.client.init)

    def _open(self, run_id: str | None) -> tuple[Any, str]:
        options = {"project": self.run_name, **self.init_kwargs}
        if run_id is not None:
            options |= {"name": run_id, "resume": "must"}
        elif not options.get("name"):  # its own are numbered, so jobs that start together get the same
            options["name"] = f"{self.run_name}-{new_id()[:8]}"
        run = self.client.init(**options)
        return run, run.name

    def _store(self, config: dict[str, Any]) -> None:
        self._run.config.update(config)

    def _write(self, values: Mapping[str, Any], step: int, **kwargs: Any) -> None:
        self._run.log(with_text_names(values), step=step, **kwargs)

    def _close(self) -> None:
        self._run.finish()
