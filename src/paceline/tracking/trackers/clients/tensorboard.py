"""TensorBoard, through torch's writer."""

import os
import time
from collections.abc import Mapping
from typing import Any

from paceline.tracking.trackers.adapter import Adapter, new_id
from paceline.tracking.trackers.protocol import on_main_process
from paceline.tracking.trackers.values import as_json


class TensorBoardTracker(Adapter):
    name = package = "tensorboard"
    requires_logging_directory = True
    url_schemes = None
    writer = Adapter.tracker

    def __init__(self, run_name: str, logging_dir: str | os.PathLike[str], **kwargs: Any) -> None:
        super().__init__(run_name, **kwargs)
        self.logging_dir = os.path.join(logging_dir, run_name)  # noqa: PTH118  (it may be a URL)

    def _check(self) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._require_accepted(SummaryWriter)

    def _open(self, run_id: str | None) -> tuple[Any, str]:
        from torch.utils.tensorboard import SummaryWriter

        # Readers then drop what was logged between the checkpoint and the interruption.
        resumed = {} if run_id is None else {"purge_step": self._highest_step + 1}
        return SummaryWriter(self.logging_dir, **(resumed | self.init_kwargs)), run_id or new_id()

    def _store(self, config: dict[str, Any]) -> None:
        import fsspec
        import yaml

        settings, folder = as_json(config), str(time.time())
        scalars = {name: each if isinstance(each, int | float) else str(each) for name, each in settings.items()}
        self._run.add_hparams(scalars, {}, run_name=folder)
        system, path = fsspec.url_to_fs(self.logging_dir)
        system.pipe_file(f"{path}/{folder}/hparams.yml", yaml.safe_dump(settings).encode())

    def _write(self, values: Mapping[str, Any], step: int, **kwargs: Any) -> None:
        for name, value in values.items():
            if isinstance(value, Mapping):  # one chart, with a line for each
                self._run.add_scalars(name, dict(self._scalars(value, int | float)), step, **kwargs)
                continue
            for tag, scalar in self._scalars({name: value}):
                (self._run.add_text if isinstance(scalar, str) else self._run.add_scalar)(tag, scalar, step, **kwargs)

    @on_main_process
    def log_images(self, values: Mapping[str, Any], step: int | None = None, **kwargs: Any) -> None:
        for name, images in values.items():
            self.tracker.add_images(name, images, self._media_step(step), **kwargs)

    def _flush(self) -> None:
        self._run.flush()

    def _close(self) -> None:
        self._run.close()
