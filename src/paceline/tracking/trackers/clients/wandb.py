"""Weights & Biases."""

from collections.abc import Mapping
from typing import Any

from paceline.tracking.trackers.adapter import Adapter
from paceline.tracking.trackers.protocol import on_main_process


class WandBTracker(Adapter):
    name, package = "wandb", "wandb"
    has_current_run = True
    run = Adapter.tracker

    def _check(self) -> None:
        self._require_accepted(self.client.init)

    def _open(self, run_id: str | None) -> tuple[Any, str]:
        options = {"project": self.run_name, **self.init_kwargs}
        if run_id is not None and not any(map(options.get, ("id", "resume_from", "fork_from"))):
            options |= {"id": run_id, "resume": "allow"}
        run = self.client.init(**options)
        return run, run.id

    def _store(self, config: dict[str, Any]) -> None:
        self._run.config.update(config, allow_val_change=True)

    @on_main_process
    def log(self, values: Mapping[str, Any], step: int | None = None, **kwargs: Any) -> None:
        self.open()
        self._write(values, step, **kwargs)

    def _write(self, values: Mapping[str, Any], step: int | None, **kwargs: Any) -> None:
        if step is None and self._highest_step >= 0:
            # wandb counts for itself, also the script's own calls. But offline, a resumed run's count begins again.
            if self._run.step <= self._highest_step:
                step, kwargs = self._highest_step + 1, {"commit": True, **kwargs}
            self._highest_step = -1
        self._run.log(dict(values), step=step, **kwargs)

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        return state if self._is_finished else state | {"step": max(state["step"], self._run.step - 1)}

    @on_main_process
    def log_images(self, values: Mapping[str, Any], step: int | None = None, **kwargs: Any) -> None:
        self.open()
        self.log({name: list(map(self.client.Image, images)) for name, images in values.items()}, step, **kwargs)

    @on_main_process
    def log_table(
        self,
        table_name: str,
        columns: list[str] | None = None,
        data: list[list[Any]] | None = None,
        dataframe: Any = None,
        step: int | None = None,
        **kwargs: Any,
    ) -> None:
        self.log({table_name: self.client.Table(columns=columns, data=data, dataframe=dataframe)}, step, **kwargs)

    def _close(self) -> None:
        self._run.finish()
