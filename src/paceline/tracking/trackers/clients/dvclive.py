"""DVCLive. Its folder is the run."""

import csv
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from paceline.tracking.trackers.adapter import Adapter, new_id
from paceline.tracking.trackers.values import as_json

_REST_FOR_EACH_SECOND = 50


class DVCLiveTracker(Adapter):
    name = package = "dvclive"
    live = Adapter.tracker

    def __init__(self, run_name: str | None = None, live: Any = None, **kwargs: Any) -> None:
        super().__init__(run_name, **kwargs)
        self._given, self._sync_due = live, 0.0
        self._continued: set[str] | None = None
        """In a resumed run, the metrics that have been logged since."""

    def _check(self) -> None:
        self._require_accepted(self.client.Live)

    def _open(self, run_id: str | None) -> tuple[Any, str]:
        self._continued = None if run_id is None else set()
        options = self.init_kwargs if run_id is None else self.init_kwargs | {"resume": True}
        return self._given or self.client.Live(**options), run_id or new_id()

    def _store(self, config: dict[str, Any]) -> None:
        self._run.log_params(as_json(config))

    def _write(self, values: Mapping[str, Any], step: int, **kwargs: Any) -> None:
        self._run.step = step
        for name, value in self._scalars(values):
            if self._continued is not None and name not in self._continued:
                self._continued.add(name)
                _cut_history(Path(self._run.plots_dir, "metrics", f"{name}.tsv"), step)
            self._run.log_metric(name, value, **kwargs)
        if time.monotonic() >= self._sync_due:
            self._flush()

    def _flush(self) -> None:
        """It reads the whole history again, which is too slow for every step."""
        began = time.monotonic()
        self._run.sync()
        self._sync_due = time.monotonic() + (time.monotonic() - began) * _REST_FOR_EACH_SECOND

    def _abandon(self) -> None:
        """Ending it would save an experiment in git."""

    def _close(self) -> None:
        self._run.end()


def _cut_history(path: Path, step: int) -> None:
    """Drop the rows from `step` on, which a resumed run is about to log again. Plots would run backwards."""
    if not path.exists():
        return
    with path.open(encoding="utf-8", newline="") as file:
        rows = list(csv.reader(file, delimiter="\t"))
    if not rows:
        return
    header, column = rows[0], rows[0].index("step")
    kept = [row for row in rows[1:] if len(row) == len(header) and int(row[column]) < step]
    draft = path.with_name(f"{path.name}.draft")
    with draft.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter="\t", lineterminator="\n").writerows([header, *kept])
    draft.replace(path)
