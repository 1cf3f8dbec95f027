"""MLflow."""

import json
import os
import re
from collections.abc import Mapping
from typing import Any

from paceline.config.environment import read_variable
from paceline.config.system import IS_WINDOWS
from paceline.tracking.trackers.adapter import Adapter
from paceline.tracking.trackers.protocol import on_main_process
from paceline.tracking.trackers.shielding import keeping_draws
from paceline.tracking.trackers.values import flatten

_REFUSED = re.compile(r"[^\w./ -]" if IS_WINDOWS else r"[^\w./ :-]")
_LONGEST_NAME = 250


class MLflowTracker(Adapter):
    name = package = "mlflow"
    has_current_run = True
    active_run = Adapter.tracker

    def __init__(
        self,
        experiment_name: str | None = None,
        logging_dir: str | os.PathLike[str] | None = None,
        run_id: str | None = None,
        tags: Mapping[str, Any] | str | None = None,
        nested_run: bool | None = False,
        run_name: str | None = None,
        description: str | None = None,
    ) -> None:
        super().__init__(run_name)
        self.experiment_name = read_variable("MLFLOW_EXPERIMENT_NAME") or experiment_name
        self.logging_dir = None if logging_dir is None else os.fspath(logging_dir)
        self._given_id = read_variable("MLFLOW_RUN_ID") or run_id
        tags = read_variable("MLFLOW_TAGS") or tags
        nested = read_variable("MLFLOW_NESTED_RUN") or nested_run
        self.init_kwargs = {
            "run_name": run_name,
            "description": description,
            "tags": json.loads(tags) if isinstance(tags, str) else tags,
            "nested": str(nested).lower() in ("1", "true"),
        }

    def _check(self) -> None:
        self._require_accepted(self.client.start_run)

    def _open(self, run_id: str | None) -> tuple[Any, str]:
        if run_id := self._given_id or run_id:
            run = self.client.start_run(run_id=run_id, **(self.init_kwargs | {"description": None}))
        else:
            run = self.client.start_run(experiment_id=self._experiment_id(), **self.init_kwargs)
        self._is_new = not run_id
        return run, run.info.run_id

    def _experiment_id(self) -> Any:
        if self.experiment_name is None:
            return None
        if found := self.client.get_experiment_by_name(self.experiment_name):
            return found.experiment_id
        return self.client.create_experiment(self.experiment_name, artifact_location=self.logging_dir)

    def _store(self, config: dict[str, Any]) -> None:
        """MLflow never lets a parameter change, and a resumed script's arguments often do. Those become tags."""
        from_config = {self._allowed(name): str(value) for name, value in flatten(config)}
        kept = self.client.get_run(self._run_id).data.params
        if new := {name: text for name, text in from_config.items() if name not in kept}:
            self.client.log_params(new, run_id=self._run_id)
        for name, text in from_config.items():
            if kept.get(name, text) != text:
                self.client.MlflowClient().set_tag(self._run_id, f"resumed.{name}", text)

    def _write(self, values: Mapping[str, Any], step: int, **kwargs: Any) -> None:
        if numbers := {self._allowed(name): value for name, value in self._scalars(values, int | float)}:
            with keeping_draws():  # it draws how long to wait before it tries again
                self.client.log_metrics(numbers, step=step, run_id=self._run_id, **kwargs)

    def _allowed(self, name: str) -> str:
        """For one name that it refuses, MLflow drops all the values of the call."""
        parts = _REFUSED.sub("_", name)[:_LONGEST_NAME].split("/")
        allowed = "/".join(part for part in parts if part.strip(".")) or "_"
        if allowed != name:
            self._say_once(f"writes {name!r} as {allowed!r}, since it cannot hold that name")
        return allowed

    @on_main_process
    def log_figure(self, figure: Any, artifact_file: str, **save_kwargs: Any) -> None:
        self.client.MlflowClient().log_figure(self.tracker.info.run_id, figure, artifact_file, **save_kwargs)

    @on_main_process
    def log_artifacts(self, local_dir: str, artifact_path: str | None = None) -> None:
        self.client.log_artifacts(local_dir, artifact_path, run_id=self.tracker.info.run_id)

    @on_main_process
    def log_artifact(self, local_path: str, artifact_path: str | None = None) -> None:
        self.client.log_artifact(local_path, artifact_path, run_id=self.tracker.info.run_id)

    def _abandon(self) -> None:
        self._close()
        service = self.client.MlflowClient()
        is_empty = not service.get_run(self._run_id).data.metrics and not service.list_artifacts(self._run_id)
        if self._is_new and is_empty:
            service.delete_run(self._run_id)  # MLflow keeps it among the deleted runs

    def fail(self, error: BaseException) -> None:
        """MLflow's own exit handler would call it finished."""
        self._close("KILLED" if isinstance(error, KeyboardInterrupt) else "FAILED")

    def _close(self, status: str = "FINISHED") -> None:
        if (active := self.client.active_run()) and active.info.run_id == self._run_id:
            self.client.end_run(status)
        else:  # each thread has its own active run, and the script may have ended or nested it
            self.client.MlflowClient().set_terminated(self._run_id, status)
