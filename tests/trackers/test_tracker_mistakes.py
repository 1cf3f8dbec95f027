"""Trackers that fail, and bad input. These need no client."""

import sys
import time

import pytest
import torch
from test_trackers import Notebook, logged, started

from paceline import PacelineError
from paceline.tracking.trackers import Trackers, catalog, reporting


class Flaky(Notebook):
    seconds = 0

    def log(self, values, step=None):
        if values["loss"] < 0:
            time.sleep(self.seconds)
            raise ConnectionError("the server is down")
        self.calls.append(values["loss"])

    def finish(self):
        raise OSError("cannot close")


def test_a_failure_is_reported_once_and_stops_nothing(tmp_path, capsys):
    trackers = started([flaky := Flaky(), "jsonl"], tmp_path)
    for loss in (1, -1, -1, 2):
        trackers.log({"loss": loss})
    trackers.finish()
    printed = capsys.readouterr().err
    assert flaky.calls == ["start", 1, 2] and len(logged(tmp_path)) == 4
    assert printed.count("notebook tracker failed in log, and training goes on. ConnectionError: the server") == 1
    assert "OSError: cannot close" in printed and "missed 2 of the calls" in printed


def test_a_tracker_that_fails_slowly_is_given_a_rest(monkeypatch):
    monkeypatch.setattr(reporting, "_SLOW_FAILURE", 0.005)
    trackers, deadline = started(flaky := Flaky()), time.monotonic() + 30
    flaky.seconds = 0.02
    trackers.log({"loss": -1})
    trackers.log({"loss": 1})
    while flaky.calls == ["start"] and time.monotonic() < deadline:
        trackers.log({"loss": 2})
    assert flaky.calls == ["start", 2]


def test_a_full_disk_is_reported(tmp_path, capsys):
    (tmp_path / "logs").mkdir()
    (tmp_path / "logs/run.jsonl").symlink_to("/dev/full")
    trackers = started("jsonl", tmp_path)
    trackers.log({"loss": 1})
    trackers.get("jsonl", unwrap=True).accepts("anything")
    trackers.finish()
    assert "No space left" in capsys.readouterr().err


def test_logging_before_the_start_is_pointed_out_once(capsys):
    for trackers in (Trackers(None, None, is_main=True), Trackers(Notebook(), None, is_main=True)):
        trackers.log({"loss": 1})
        trackers.log({"loss": 1})
    assert capsys.readouterr().err.count("log does nothing before init_trackers") == 1


@pytest.mark.parametrize("is_main", [True, False])
@pytest.mark.parametrize(
    ("log_with", "folder", "phrase"),
    [
        ("wanbd", None, "Did you mean wandb?"),
        (["jsonl", "comet_ml"], "out", "pip install comet_ml"),
        ("wandb", None, "pip install wandb"),
        (catalog.CLIENTS["wandb"]("run"), None, "pip install wandb"),
        ("jsonl", None, "Pass project_dir"),
        ("aim", "s3://bucket", "cannot write to a s3:// folder"),
        (Notebook, None, "Give an object"),
        (3, None, "a `name` and a `log` method"),
    ],
)
def test_a_bad_choice_is_refused_on_every_process(tmp_path, monkeypatch, log_with, folder, phrase, is_main):
    (tmp_path / "wandb").mkdir()  # as an earlier run leaves it
    (tmp_path / "aim.py").write_text("raise AssertionError('it was imported')")
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    with pytest.raises(PacelineError) as error:
        Trackers(log_with, folder, is_main)
    assert phrase in str(error.value)


@pytest.mark.parametrize(
    ("call", "phrase"),
    [
        (lambda trackers: trackers.start(""), "project's name"),
        (lambda trackers: trackers.start("run", [1]), "config must be a dict"),
        (lambda trackers: trackers.start("run", None, {"name": "x"}), "a dict for each tracker"),
        (lambda trackers: trackers.start("run", None, {"wanbd": {}}), "Did you mean wandb"),
        (lambda trackers: trackers.start("run", None, {"jsonl": {"size": 1}}), "jsonl tracker cannot start.*size"),
        (lambda trackers: trackers.log(0.5), "log takes a dict"),
        (lambda trackers: trackers.log({}, step=0.5), "step must be a whole number"),
        (lambda trackers: trackers.log({"x": torch.ones(1, device="meta")}), "meta device"),
        (lambda trackers: trackers.get("wandb"), "not in log_with, which has jsonl"),
        (lambda trackers: trackers.load_state_dict({"step": 1}), "not a state of trackers"),
    ],
)
def test_bad_arguments(tmp_path, call, phrase):
    with pytest.raises(PacelineError, match=phrase):
        call(started("jsonl", tmp_path))


def test_a_folder_that_cannot_be_written_is_an_error_at_the_start(tmp_path):
    (tmp_path / "logs").touch()
    with pytest.raises(PacelineError, match="jsonl tracker cannot start"):
        started("jsonl", tmp_path)
