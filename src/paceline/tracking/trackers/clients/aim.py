"""Aim."""

import os
from collections.abc import Mapping
from typing import Any

from paceline.tracking.trackers.adapter import Adapter
from paceline.tracking.trackers.protocol import on_main_process
from paceline.tracking.trackers.values import as_json, flatten


class AimTracker(Adapter):
    name = package = "aim"
    requires_logging_directory = True
    url_schemes = ("aim",)
    writer = Adapter.tracker

    def __init__(self, run_name: str, logging_dir: str | os.PathLike[str] | None = ".", **kwargs: Any) -> None:
        super().__init__(run_name, **kwargs)
        self.aim_repo_path = None if logging_dir is None else os.fspath(logging_dir)

    def _check(self) -> None:
        self._require_accepted(self.client.Run)

    def _open(self, run_id: str | None) -> tuple[Any, str]:
        resumed = {} if run_id is None else {"run_hash": run_id, "force_resume": True}  # a killed run keeps its lock
        run = self.client.Run(**({"repo": self.aim_repo_path} | resumed | self.init_kwargs))
        run.name = self.run_name
        return run, run.hash

    def _store(self, config: dict[str, Any]) -> None:
        self._run["hparams"] = as_json(self._config)

    def _write(self, values: Mapping[str, Any], step: int, **kwargs: Any) -> None:
        for name, value in flatten(values):
            if value is not None:
                tracked = self.client.Text(value) if isinstance(value, str) else value
                self._run.track(tracked, name=name, step=step, **kwargs)

    @on_main_process
    def log_images(
        self, values: Mapping[str, Any], step: int | None = None, kwargs: Mapping[str, Any] | None = None
    ) -> None:
        """A value is an image, or an image and its caption. `kwargs` may hold options for `aim_image` and `track`."""
        options = kwargs or {}
        for name, value in values.items():
            image, caption = value if isinstance(value, tuple) else (value, "")
            tracked = self.client.Image(image, caption=caption, **options.get("aim_image", {}))
            self.log({name: tracked}, self._media_step(step), **options.get("track", {}))

    def _close(self) -> None:
        self._run.close()
