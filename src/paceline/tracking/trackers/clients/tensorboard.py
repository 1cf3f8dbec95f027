"""TensorBoard, through torch's writer."""

import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from paceline.tracking.trackers.adapter import Adapter, new_id
from paceline.tracking.trackers.mirror import Mirror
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
        self._mirror: Mirror | None = None
        self._written = -1
        """The highest step of any event, also of those that the script gave to the writer itself."""

    def _check(self) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._require_accepted(SummaryWriter)

    def _open(self, run_id: str | None) -> tuple[Any, str]:
        from torch.utils.tensorboard import SummaryWriter

        if run_id is None:
            self._written = -1
        # Readers then drop what was logged between the checkpoint and the interruption.
        last = max(self._highest_step, self._written)
        resumed = {"purge_step": last + 1} if run_id is not None and last >= 0 else {}
        self._mirror = Mirror(self.logging_dir) if "://" in self.logging_dir else None
        writer = SummaryWriter(self._mirror.folder if self._mirror else self.logging_dir, **resumed | self.init_kwargs)
        self._watch(writer.file_writer)
        return writer, run_id or new_id()

    def _watch(self, file_writer: Any) -> None:
        add_event = file_writer.add_event

        def add_and_note(event: Any, step: Any = None, walltime: float | None = None) -> None:
            add_event(event, step, walltime)
            self._written = max(self._written, event.step)
            self._upload_if_due()

        file_writer.add_event = add_and_note

    def _upload_if_due(self) -> None:
        if self._mirror and self._mirror.pace.is_due:
            try:
                self._flush()
            except Exception as error:  # which must not cost the values that come next
                self._say_once(f"could not upload for a {type(error).__name__}, and will try again")

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"written": self._written}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        if not self.is_open:
            self._written = state.get("written", -1)

    def _store(self, config: dict[str, Any]) -> None:
        import yaml

        settings, folder = as_json(config), str(time.time())
        scalars = {name: each if isinstance(each, int | float) else str(each) for name, each in settings.items()}
        self._run.add_hparams(scalars, {}, run_name=folder)
        Path(self._run.get_logdir(), folder, "hparams.yml").write_bytes(yaml.safe_dump(settings).encode())

    def _write(self, values: Mapping[str, Any], step: int, **kwargs: Any) -> None:
        for name, value in values.items():
            if isinstance(value, Mapping):  # one chart, with a line for each
                self._run.add_scalars(name, dict(self._scalars(value, int | float)), step, **kwargs)
                continue
            for tag, scalar in self._scalars({name: value}):
                (self._run.add_text if isinstance(scalar, str) else self._run.add_scalar)(tag, scalar, step, **kwargs)
        self._upload_if_due()

    @on_main_process
    def log_images(self, values: Mapping[str, Any], step: int | None = None, **kwargs: Any) -> None:
        for name, images in values.items():
            self.tracker.add_images(name, images, self._media_step(step), **kwargs)

    def _flush(self) -> None:
        self._run.flush()
        if self._mirror:
            self._mirror.upload()

    def _close(self) -> None:
        self._run.close()
        self._flush()
