"""Step accounting: what is counted where, and the files."""

import json
import time

import pytest
import torch
from support import fit, ids, launch, network, on, regression_data, squared_error, write_script
from torch.utils.data import DataLoader, default_collate

from paceline import Accelerator, compat
from paceline.config.clock import PHASES
from paceline.testing import run
from paceline.training import accounting

NAP = 0.02


def records(folder):
    return [json.loads(path.read_text()) for path in sorted(folder.glob("timing/*/*.json"))]


def totals(record):
    return {name: sum(values) for name, values in record["intervals"].items()}


@pytest.mark.parametrize("transport", ["shm", "gloo"])
@pytest.mark.alone
def test_planted_sleeps_land_in_their_phases(tmp_path, transport):
    class Slow:
        def state_dict(self):
            time.sleep(10 * NAP)
            return {}

        def load_state_dict(self, _):
            pass

    def script(accelerator):
        def collate(samples):
            time.sleep(NAP * accelerator.process_index)
            return default_collate(samples)

        optimizer = torch.optim.SGD((model := network()).parameters(), 0.01)
        optimizer.register_step_pre_hook(lambda *_: time.sleep(NAP))
        fit(accelerator, model, DataLoader(regression_data(40), 4, collate_fn=collate), squared_error, optimizer)
        accelerator.register_for_checkpointing(Slow())
        accelerator.load_state(accelerator.save_state())

    on(2, script, project_dir=tmp_path, transport=transport)
    first, second = map(totals, found := records(tmp_path))
    assert [(each["process"], each["state"]) for each in found] == [(0, "ended"), (1, "ended")]
    assert second["data"] >= 20 * NAP and first["waiting"] >= 10 * NAP and first["communication"] > 0
    for own, record in zip((first, second), found, strict=True):
        assert [own[name] for name in ("steps", "batches", "saves", "loads")] == [20, 20, 1, 1]
        assert own["optimizer"] >= 20 * NAP and own["checkpoint"] >= 10 * NAP
        assert sum(own[name] for name in PHASES) == pytest.approx(record["intervals"]["end"][-1], abs=1e-3)
        assert 2**26 < record["intervals"]["memory"][-1] < 2**36


def test_space_is_bounded_and_nothing_is_lost_in_merging(tmp_path):
    for start in range(150):
        (folder := tmp_path / "timing" / f"20200101T000000.{start:06}Z").mkdir(parents=True)
        (folder / "0.json").write_text("{}")
    (notes := tmp_path / "timing" / "20200101T000000.000000Z" / "notes.txt").write_text("mine")

    def script():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(accounting, "_FIRST_SECONDS", 1e-9)
            return sum(1 for _ in Accelerator(project_dir=tmp_path).prepare(ids(20000, 1)))

    run(script, 1)
    *earlier, record = records(tmp_path)
    assert len(earlier) == 99 and notes.exists()
    assert 256 <= len(record["intervals"]["end"]) <= 512 and totals(record)["batches"] == 20000


def test_a_crash_is_recorded(tmp_path):
    text = f"from paceline import Accelerator\nAccelerator(project_dir={str(tmp_path)!r})\nraise KeyError('lost')"
    assert launch(write_script(tmp_path, text)).returncode == 1
    assert [(each["state"], each["error"]) for each in records(tmp_path)] == [("failed", "KeyError: 'lost'")]


def test_a_folder_that_cannot_be_written_does_not_end_the_run(tmp_path):
    (tmp_path / "timing").write_text("in the way")
    assert on(1, lambda accelerator: len(list(accelerator.prepare(ids(4, 2)))), project_dir=tmp_path) == [2]


def test_the_drop_in_writes_only_in_a_folder_that_the_launcher_names(tmp_path, monkeypatch):
    def script():
        return len(list(compat.Accelerator(project_dir=tmp_path / "own").prepare(ids(4, 1))))

    run(script, 1)
    monkeypatch.setenv("PACELINE_PROJECT_DIR", str(tmp_path))
    run(script, 2)
    assert not (tmp_path / "own").exists() and [totals(each)["batches"] for each in records(tmp_path)] == [2, 2]
