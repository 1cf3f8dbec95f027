"""SwanLab."""

from collections.abc import Mapping
from typing import Any

from paceline.tracking.trackers.adapter import Adapter
from paceline.tracking.trackers.protocol import on_main_process
from paceline.tracking.trackers.values import flatten


class SwanLabTracker(Adapter):
    name = package = "swanlab"
    has_current_run = True
    run = Adapter.tracker

    def _check(self) -> None:
        self._require_accepted(self.client.init)

    def _open(self, run_id: str | None) -> tuple[Any, str]:
        options = {"project": self.run_name, **self.init_kwargs}
        if run_id is not None and not options.get("id"):
            options |= {"id": run_id, "resume": "allow"}
        run = self.client.init(**options)
        return run, run.id

    def _store(self, config: dict[str, Any]) -> None:
        self._run.config.update(config)

    def _write(self, values: Mapping[str, Any], step: int, **kwargs: Any) -> None:
        text = self.client.Text
        items = {name: text(value) if isinstance(value, str) else value for name, value in flatten(values)}
        self._run.log(items, step=step, **kwargs)

    @on_main_process
    def log_images(self, values: Mapping[str, Any], step: int | None = None, **kwargs: Any) -> None:
        self.open()
        media = {name: list(map(self.client.Image, images)) for name, images in values.items()}
        self.log(media, self._media_step(step), **kwargs)

    def _close(self) -> None:
        self._run.finish()
