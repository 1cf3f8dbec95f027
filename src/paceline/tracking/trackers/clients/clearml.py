"""ClearML."""

import math
from collections.abc import Mapping
from typing import Any

from paceline.config.environment import read_variable
from paceline.config.errors import PacelineError
from paceline.tracking.trackers.adapter import Adapter
from paceline.tracking.trackers.protocol import on_main_process

_SPLITS = ("train", "eval", "test")


class ClearMLTracker(Adapter):
    name = package = "clearml"
    has_current_run = True
    task = Adapter.tracker

    def __init__(self, run_name: str | None = None, **kwargs: Any) -> None:
        super().__init__(run_name, **kwargs)
        self._is_borrowed = False

    def _check(self) -> None:
        self._require_accepted(self.client.Task.init)

    def _open(self, run_id: str | None) -> tuple[Any, str]:
        task = self.client.Task.current_task()
        self._is_borrowed = task is not None  # the script's own, which it will close itself
        if task is None:
            options = {
                "project_name": read_variable("CLEARML_PROJECT") or self.run_name,
                "task_name": read_variable("CLEARML_TASK") or self.run_name,
                "reuse_last_task_id": False,  # or it erases the last task of that name, which may be the one to resume
                **self.init_kwargs,
            }
            if run_id is not None and not isinstance(options.get("continue_last_task"), str):
                # A number is what ClearML adds to every step. True would add the last one.
                options |= {"reuse_last_task_id": run_id, "continue_last_task": 0}
            self.client.Task.set_random_seed(None)  # or it seeds torch, on every device
            task = self.client.Task.init(**options)
        return task, task.id

    def _store(self, config: dict[str, Any]) -> None:
        self._run.connect_configuration(config)

    def _write(self, values: Mapping[str, Any], step: int, **kwargs: Any) -> None:
        for name, value in self._scalars(values, int | float):
            if math.isfinite(value):
                self._run.get_logger().report_scalar(*_title_and_series(name), value, step, **kwargs)
            else:
                self._say_once(f"leaves out {name!r} where it is {value}, which it would show as 0")

    @on_main_process
    def log_images(self, values: Mapping[str, Any], step: int | None = None, **kwargs: Any) -> None:
        logger = self.tracker.get_logger()
        for name, image in values.items():
            logger.report_image(*_title_and_series(name), self._media_step(step), image=image, **kwargs)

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
        if dataframe is None and data is None:
            raise PacelineError("log_table needs data or a dataframe.")
        table = dataframe if dataframe is not None else [*([columns] if columns else []), *(data or [])]
        logger = self.tracker.get_logger()
        logger.report_table(*_title_and_series(table_name), self._media_step(step), table_plot=table, **kwargs)

    def _flush(self) -> None:
        self._run.flush()

    def _close(self) -> None:
        if self._is_borrowed:
            self._flush()
        else:
            self._run.close()


def _title_and_series(name: str) -> tuple[str, str]:
    """`train_loss` and `eval_loss` are two lines of one chart."""
    split, _, rest = name.partition("_")
    return (rest, split) if rest and split in _SPLITS else (name, "train")
