"""Comet."""

from collections.abc import Mapping
from typing import Any

from paceline.tracking.trackers.adapter import Adapter


class CometMLTracker(Adapter):
    name = package = "comet_ml"
    has_current_run = True
    writer = Adapter.tracker

    def _check(self) -> None:
        self._require_accepted(self.client.start)

    def _open(self, run_id: str | None) -> tuple[Any, str]:
        options = {"project_name": self.run_name, **self.init_kwargs}
        if run_id is not None and not options.get("experiment_key"):
            options |= {"experiment_key": run_id, "mode": "get_or_create"}
        experiment = self.client.start(**options)
        return experiment, experiment.get_key()

    def _store(self, config: dict[str, Any]) -> None:
        self._run.log_parameters(config)

    def _write(self, values: Mapping[str, Any], step: int, **kwargs: Any) -> None:
        self._run.set_step(step)
        for name, value in self._scalars(values):
            if isinstance(value, str):
                self._run.log_other(name, value)
            else:
                self._run.log_metric(name, value, step=step, **kwargs)

    def _close(self) -> None:
        self._run.end()
