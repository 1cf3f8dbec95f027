"""JSON Lines and the user's own trackers. The real clients, failures and bad input are in tests/trackers."""

import argparse
import enum
import json
import math
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from types import SimpleNamespace

import fsspec
import numpy as np
import pytest
import torch

from paceline.testing import run
from paceline.tracking.trackers import Trackers, group
from paceline.tracking.trackers.protocol import GeneralTracker, on_main_process


class Notebook(GeneralTracker):
    name, requires_logging_directory, tracker = "notebook", False, "the client"

    def __init__(self, *args, **kwargs):
        self.arguments, self.calls = (args, kwargs), []

    def start(self):
        self.calls.append("start")

    def store_init_configuration(self, values):
        self.calls.append(values)

    @on_main_process
    def log(self, values, step=None, **kwargs):
        self.calls.append((values, step, kwargs))

    def finish(self):
        self.calls.append("finish")


def started(log_with, folder=None, project="run", **options):
    trackers = Trackers(log_with, folder and str(folder), is_main=True)
    trackers.start(project, **options)
    return trackers


def parse(text):
    return [json.loads(line, parse_constant=pytest.fail) for line in text.splitlines()]


def lines(folder):
    return parse((folder / "logs/run.jsonl").read_text())


def logged(folder):
    return [(line["step"], line["values"]) for line in lines(folder) if "step" in line]


def test_lines_can_be_read_while_the_run_lives(tmp_path):
    began = time.time()
    trackers = started("jsonl", tmp_path, config={"lr": 0.1, "path": tmp_path, "clip": math.inf, "sizes": (1, 2)})
    trackers.log({"loss": 0.1}, step=np.int64(5))
    trackers.log({"loss": 1e-30, 'é "q"\n': "a\nb"})
    first, *rest = lines(tmp_path)
    assert first["config"] == {"lr": 0.1, "path": str(tmp_path), "clip": "Infinity", "sizes": [1, 2]}
    assert first["project"] == "run" and all(began <= line["time"] <= time.time() + 1e-6 for line in rest)
    assert logged(tmp_path) == [(5, {"loss": 0.1}), (6, {"loss": 1e-30, 'é "q"\n': "a\nb"})]


@pytest.mark.parametrize(
    ("value", "written"),
    [
        (math.nan, {"x": "NaN"}),
        (-math.inf, {"x": "-Infinity"}),
        (torch.tensor([math.inf]), {"x": "Infinity"}),
        (torch.tensor(1.5, dtype=torch.bfloat16, requires_grad=True), {"x": 1.5}),
        (np.float32(2), {"x": 2.0}),
        (True, {"x": 1}),
        (None, {}),
        ({"a": torch.tensor(3), "b": {"c": 4}}, {"x/a": 3, "x/b/c": 4}),
    ],
)
def test_values_are_numbers_or_text_under_new_and_known_names(tmp_path, value, written):
    trackers = started("jsonl", tmp_path)
    for _ in range(2):
        trackers.log({"x": value})
    assert repr(logged(tmp_path)) == repr([(0, written), (1, written)])


def test_what_a_line_cannot_hold_is_reported_once(tmp_path, capsys):
    trackers = started("jsonl", tmp_path)
    for _ in range(2):
        trackers.log({"weights": torch.ones(3), "loss": 1})
    assert logged(tmp_path) == [(0, {"loss": 1}), (1, {"loss": 1})]
    assert capsys.readouterr().err.count("leaves out 'weights'") == 1


@pytest.mark.parametrize("project", ["../../up", "a/b c", "é" * 300, "..", "nul\0"])
def test_any_project_name_gives_a_file_in_logs(tmp_path, project):
    started("jsonl", tmp_path, project).finish()
    (path,) = tmp_path.rglob("*.jsonl")
    assert path.parent == tmp_path / "logs" and parse(path.read_text())[0]["project"] == project


def test_a_torn_line_does_not_spoil_the_next_run(tmp_path):
    (tmp_path / "logs").mkdir()
    (path := tmp_path / "logs/run.jsonl").write_text('{"step": 3, "ti')
    started("jsonl", tmp_path).log({"loss": 1})
    assert [line.get("values") for line in parse(path.read_text().partition("\n")[2])] == [None, {"loss": 1}]


def test_lines_at_a_url_are_appended_to(tmp_path):
    for loss in (1, 2):
        trackers = started("jsonl", f"memory:/{tmp_path}")
        trackers.log({"loss": loss})
        trackers.finish()
    text = fsspec.filesystem("memory").cat_file(f"{tmp_path}/logs/run.jsonl").decode()
    assert [line.get("values") for line in parse(text)] == [None, {"loss": 1}, None, {"loss": 2}]


def test_what_is_held_back_is_written_at_exit_and_no_client_is_imported(tmp_path):
    script = f"""
import sys
from paceline.tracking.trackers import Trackers, catalog
trackers = Trackers("jsonl", "local://{tmp_path}", True)
trackers.start("run")
trackers.log({{"loss": 1}})
print(set(catalog.CLIENTS) & set(sys.modules), len(open("{tmp_path}/logs/run.jsonl").readlines()))
raise ValueError
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "set() 1\n"
    assert logged(tmp_path) == [(0, {"loss": 1})]


@pytest.mark.parametrize("is_loaded_first", [True, False])
def test_a_resume_continues_the_run_and_its_steps(tmp_path, is_loaded_first):
    first = started("jsonl", tmp_path)
    first.log({"loss": 1}, step=10)
    state = json.loads(json.dumps(first.state_dict()))
    first.log({"loss": 2})
    second = Trackers("jsonl", str(tmp_path), is_main=True)
    for action in ("load", "start") if is_loaded_first else ("start", "load"):
        second.state_dict()  # as `load_state` does, to be able to undo
        second.load_state_dict(state) if action == "load" else second.start("run")
    second.log({"loss": 3})
    starts = [line for line in lines(tmp_path) if "config" in line]
    assert [(line["run"], line.get("resumed_from")) for line in starts] == [(starts[0]["run"], at) for at in (None, 10)]
    assert logged(tmp_path) == [(10, {"loss": 1}), (11, {"loss": 2}), (11, {"loss": 3})]


def test_loading_the_best_checkpoint_does_not_rewind_the_run(tmp_path):
    trackers = started("jsonl", tmp_path)
    trackers.open()
    best = trackers.state_dict()
    trackers.log({"loss": 1}, step=5)
    trackers.load_state_dict(best)
    trackers.log({"test": 2})
    assert [line.get("step") for line in lines(tmp_path)] == [None, 5, 6]


def test_another_project_or_a_second_start_begins_a_new_run(tmp_path):
    earlier = started("jsonl", tmp_path, "pretraining")
    earlier.log({"loss": 1}, step=10)
    earlier.finish()
    assert earlier.state_dict()["trackers"]["jsonl"]["step"] == 10
    trackers = started("jsonl", tmp_path)
    trackers.load_state_dict(earlier.state_dict())
    trackers.log({"loss": 2})
    trackers.start("run")
    trackers.log({"loss": 3})
    assert logged(tmp_path) == [(0, {"loss": 2}), (0, {"loss": 3})]
    assert len({line["run"] for line in lines(tmp_path) if "run" in line}) == 2


def test_a_fault_still_ends_the_process_after_a_client_has_caught_it():
    script = """
import ctypes, faulthandler, resource, signal
from paceline.tracking.trackers.shielding import shielded
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
faulthandler.enable()
with shielded():
    signal.signal(signal.SIGSEGV, print)  # as ClearML does
ctypes.string_at(0)
"""
    job = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=100)
    assert job.returncode == -signal.SIGSEGV and "Segmentation fault" in job.stderr


@dataclass
class Settings:
    lr: float


@pytest.mark.parametrize("config", [{"lr": 0.1}, Settings(0.1), argparse.Namespace(lr=0.1)])
def test_the_calls_that_a_tracker_gets(config):
    trackers = started(notebook := Notebook(), config=config)
    trackers.log({"loss": torch.tensor(2.0)}, 3, {"notebook": {"commit": False}, "wandb": {"other": 1}})
    assert (trackers.names, trackers.running) == (["notebook"], [notebook])
    assert (trackers.get("notebook"), trackers.get("notebook", unwrap=True)) == (notebook, "the client")
    trackers.finish()
    trackers.finish()
    assert notebook.calls == ["start", {"lr": 0.1}, ({"loss": 2.0}, 3, {"commit": False}), "finish"]


def test_any_object_with_a_name_and_log_is_a_tracker_and_may_have_a_state():
    seen = []
    plain = SimpleNamespace(name="plain", log=lambda values, step: seen.append(values))
    stateful = SimpleNamespace(**vars(plain), state_dict=lambda: {"id": 4}, load_state_dict=seen.append)
    resumed = Trackers([plain, stateful], None, is_main=True)
    resumed.load_state_dict(started([plain, stateful]).state_dict())
    resumed.start("run")
    resumed.log({"loss": 1})
    assert seen == [{"id": 4}, {"loss": 1}, {"loss": 1}]


def test_names_may_be_enums_and_repeat(tmp_path):
    kind = enum.Enum("Kind", {"LINES": "jsonl"}, type=str).LINES
    trackers = started([kind, "jsonl"], tmp_path)
    assert trackers.names == ["jsonl"] and trackers.get(kind, unwrap=True) == str(tmp_path / "logs/run.jsonl")


def test_only_the_main_process_writes(tmp_path):
    trackers = Trackers(["jsonl", notebook := Notebook()], str(tmp_path), is_main=False)
    trackers.start("run", {"lr": 1})
    trackers.log({"loss": 1})
    trackers.get("jsonl").writer.add_scalar("loss", 1)
    trackers.get("notebook", unwrap=True).summary["best"] = 1
    trackers.finish()
    assert (list(tmp_path.iterdir()), notebook.calls, trackers.running, trackers.state_dict()) == ([], [], [], {})


def test_on_main_process_follows_main_process_only():
    def count_calls():
        careful, everywhere = Notebook(), Notebook()
        everywhere.main_process_only = False
        careful.log({})
        everywhere.log({})
        return len(careful.calls), len(everywhere.calls)

    assert run(count_calls, 2) == [(1, 1), (0, 1)]


def test_values_are_kept_as_they_were_at_the_call():
    trackers, tensor, array = started(notebook := Notebook()), torch.zeros(2), np.zeros(2)
    trackers.log({"one": tensor[0], "tensor": tensor, "list": [array]})
    tensor += 1
    array += 1
    values = notebook.calls[-1][0]
    assert (values["one"], values["tensor"].tolist(), values["list"][0].tolist()) == (0, [0, 0], [0, 0])


def test_later_calls_queue_behind_a_copy_that_is_not_done(tmp_path, monkeypatch):
    """The CPU has no events, so these stand in for a device's."""
    slow, waits = SimpleNamespace(query=lambda: False, synchronize=lambda: waits.append(time.time())), []
    monkeypatch.setattr(group, "capture", lambda values: (dict(values), [slow] if "slow" in values else []))
    trackers = started("jsonl", tmp_path)
    trackers.log({"slow": torch.tensor(1.0)})
    trackers.log({"quick": 2})
    assert (logged(tmp_path), waits) == ([], [])
    trackers.flush()
    assert logged(tmp_path) == [(0, {"slow": 1}), (1, {"quick": 2})] and lines(tmp_path)[1]["time"] <= waits[0]


@pytest.mark.gpu
def test_a_device_tensor_is_logged_without_waiting_for_the_device(tmp_path):
    trackers, loss, work = started("jsonl", tmp_path), torch.zeros((), device="cuda"), torch.ones(8192, 8192).cuda()
    for _ in range(2):  # the first use of a kernel or of pinned memory waits
        trackers.log({"loss": loss.add_(0)}, step=0)
        work @ work
    trackers.flush()
    torch.cuda.synchronize()
    for _ in range(50):
        work @ work
    trackers.log({"loss": loss.add_(1)}, step=1)
    loss.add_(1)
    trackers.log({"lr": 0.5}, step=2)
    assert not torch.cuda.current_stream().query() and len(logged(tmp_path)) == 2
    trackers.finish()
    assert logged(tmp_path)[2:] == [(1, {"loss": 1}), (2, {"lr": 0.5})]
