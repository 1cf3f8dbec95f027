"""DVCLive. Its folder is the run."""

import csv
import json
import shutil
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from paceline.tracking.trackers.adapter import Adapter, new_id
from paceline.tracking.trackers.pacing import Pace
from paceline.tracking.trackers.values import as_json


class DVCLiveTracker(Adapter):
    name = package = "dvclive"
    live = Adapter.tracker

    def __init__(self, run_name: str | None = None, live: Any = None, **kwargs: Any) -> None:
        super().__init__(run_name, **kwargs)
        self._given, self._pace = live, Pace()
        self._earlier: tempfile.TemporaryDirectory[str] | None = None
        """A copy of the run that a new one has erased, which `load_state` may yet ask for."""
        self._continued: set[str] | None = None
        """In a resumed run, the metrics that have been logged since."""

    def _check(self) -> None:
        self._require_accepted(self.client.Live)

    def _open(self, run_id: str | None) -> tuple[Any, str]:
        self._continued = None if run_id is None else set()
        self._earlier = None
        if self._given:
            return self._given, run_id or new_id()
        folder = Path(self.init_kwargs.get("dir", "dvclive"))
        if run_id is not None:
            _remove_torn(folder)
            return self.client.Live(**self.init_kwargs | {"resume": True}), run_id
        self._earlier = tempfile.TemporaryDirectory(prefix="paceline-")
        _copy_run(folder, Path(self._earlier.name))
        return self.client.Live(**self.init_kwargs), new_id()

    def _store(self, config: dict[str, Any]) -> None:
        self._run.log_params(as_json(config))

    def _write(self, values: Mapping[str, Any], step: int, **kwargs: Any) -> None:
        self._run.step = step
        for name, value in self._scalars(values):
            if self._continued is not None and name not in self._continued:
                self._continued.add(name)
                _cut_history(Path(self._run.plots_dir, "metrics", f"{name}.tsv"), step)
            with suppress(AttributeError):  # the history has it, but the summary cannot put `loss/a` under a number
                self._run.log_metric(name, value, **kwargs)
        if self._pace.is_due:
            self._flush()

    def _flush(self) -> None:
        """It reads the whole history again, which is too slow for every step."""
        with self._pace.working():
            self._run.sync()

    def _abandon(self) -> None:
        """Ending it would save an experiment in git."""
        if self._earlier:
            _copy_run(Path(self._earlier.name), Path(self._run.dir))

    def _close(self) -> None:
        self._run.end()


def _copy_run(source: Path, target: Path) -> None:
    """Only what a new run erases, since the folder may also hold models."""
    with suppress(FileNotFoundError):
        shutil.copytree(source / "plots", target / "plots", dirs_exist_ok=True)
    for name in ("metrics.json", "params.yaml"):
        with suppress(FileNotFoundError):
            shutil.copy(source / name, target)


def _remove_torn(folder: Path) -> None:
    """DVCLive rewrites these in place, and cannot resume from what a kill leaves of them."""
    with suppress(FileNotFoundError):
        try:
            json.loads((folder / "metrics.json").read_bytes())
        except ValueError:
            (folder / "metrics.json").unlink()
    with suppress(FileNotFoundError):
        if not (folder / "params.yaml").stat().st_size:
            (folder / "params.yaml").unlink()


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
