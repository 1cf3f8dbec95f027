"""Weights & Biases."""

from collections.abc import Mapping
from typing import Any

from paceline.tracking.trackers.adapter import Adapter
from paceline.tracking.trackers.protocol import on_main_process
from paceline.tracking.trackers.values import with_text_names


class WandBTracker(Adapter):
    name = package = "wandb"
    has_current_run = True
    run = Adapter.tracker
    _is_just_resumed = False

    def _check(self) -> None:
        self._require_accepted(self.client.init)

    def _open(self, run_id: str | None) -> tuple[Any, str]:
        options = {"project": self.run_name, **self.init_kwargs}
        if run_id is not None and not any(map(options.get, ("id", "resume_from", "fork_from"))):
            options |= {"id": run_id, "resume": "allow"}
        run, self._is_just_resumed = self.client.init(**options), run_id is not None
        return run, run.id

    def _store(self, config: dict[str, Any]) -> None:
        self._run.config.update(config, allow_val_change=True)

    @on_main_process
    def log(self, values: Mapping[str, Any], step: int | None = None, **kwargs: Any) -> None:
        self.open()
        self._write(values, step, **kwargs)

    def _write(self, values: Mapping[str, Any], step: int | None, **kwargs: Any) -> None:
        """Without a step wandb counts for itself, since it also sees the script's own calls."""
        if step is not None:
            self._advance(step)
        elif self._is_just_resumed and self._run.step <= self._highest_step:  # offline, its count begins again
            step, kwargs = self._highest_step + 1, {"commit": True, **kwargs}
        self._is_just_resumed = False
        self._run.log(with_text_names(values), step=step, **kwargs)

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        return state | {"step": max(state["step"], self._run.step - 1)} if self.is_open else state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._is_just_resumed = True  # also where the script has named the run, which is then open already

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
