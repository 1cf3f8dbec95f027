"""Scripts that use a real client. Each act is a process that exits as a script does, forked to import torch once."""

import importlib
import json
import math
import os
import random
import signal
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import offline
import readers
import torch

from paceline.runtime import generators
from paceline.tracking.trackers import Trackers, group

STATE = Path("state.json")
IMAGE = np.full((8, 8, 3), 200, dtype=np.uint8)


def started(name, is_loaded_first=False, **config):
    trackers = Trackers(name, "out", is_main=True)
    if is_loaded_first:
        load(trackers)
    trackers.start("digits", {"lr": 0.5, "layers": [2, 3], **config}, offline.INIT_KWARGS)
    return trackers


def save(trackers):
    STATE.write_text(json.dumps(trackers.state_dict()))


def load(trackers):
    trackers.load_state_dict(json.loads(STATE.read_text()))


def exit_without_finishing(name):
    draws = generators.mark()
    trackers = started(name, resumed=False, **{"top@k": 5})
    if name == "clearml":
        task = sys.modules[name].Task
        task.init = mock.Mock(wraps=task.init)
    trackers.log({"loss": torch.tensor(0.0, requires_grad=True), "note": "hello"}, step=0)
    trackers.log({"loss": np.float32(1), "broken": math.nan, "texts": {"first": "hello"}}, step=1)
    trackers.log({"recall@5": 1.0, 5: 1.0, "loss": 2.0, "loss/part": 1.0, "after": 8.0}, step=2)
    assert generators.mark() == draws
    assert {signal.getsignal(each) for each in (signal.SIGTERM, signal.SIGSEGV)} == {signal.SIG_DFL}
    assert name != "clearml" or task.init.call_args.kwargs["reuse_last_task_id"] is False  # which offline has no effect
    save(trackers)
    # As if the values were on a device that is still busy.
    group.capture = lambda values: (values, [SimpleNamespace(query=bool, synchronize=bool)])
    trackers.log({"late": 7.0}, step=2)
    for step in (3, 4):
        trackers.log({"loss": 100.0 + step}, step=step)


def start_then_load(name):
    trackers = started(name, resumed=True)
    trackers.state_dict()  # as `load_state` does, to be able to undo
    load(trackers)
    for step in (3, 4, 5):
        trackers.log({"loss": float(step)}, step=step)
    save(trackers)
    signal.signal(signal.SIGTERM, print)  # as `should_stop` does
    trackers.finish()
    assert signal.getsignal(signal.SIGTERM) is print


def load_then_start(name):
    trackers = started(name, is_loaded_first=True, resumed=True)
    signal.signal(signal.SIGTERM, print)
    trackers.log({"loss": 6.0})
    assert signal.getsignal(signal.SIGTERM) is print
    log_media(trackers.get(name))
    assert type(trackers.get(name, unwrap=True)).__module__.startswith((name, "torch.utils.tensorboard"))
    trackers.finish()


def log_media(tracker):
    if tracker.name == "tensorboard":
        tracker.log_images({"sample": IMAGE[None]}, step=7, dataformats="NHWC")
        tracker.writer.add_scalar("direct", 1.0, 7)
        tracker.log({"pair": {"x": 1.0, "y": 2.0}}, step=7)
    if tracker.name in ("wandb", "swanlab"):
        tracker.log_images({"sample": [IMAGE]}, step=7)
    if tracker.name in ("aim", "clearml"):
        tracker.log_images({"sample": IMAGE}, step=7)
    if tracker.name in ("wandb", "clearml"):
        tracker.log_table("table", columns=["word"], data=[["seven"]], step=7)
    if tracker.name == "mlflow":
        from matplotlib.figure import Figure

        Path("files").mkdir()
        Path("files/table").write_text("seven")
        tracker.log_artifact("files/table")
        tracker.log_artifacts("files", "folder")
        tracker.log_figure(Figure((1, 1)), "sample.svg")


def call_the_client_directly(name):
    client = importlib.import_module(name)
    trackers = started(name)
    is_resumed = STATE.exists()
    if is_resumed:
        load(trackers)
    if name == "wandb":
        client.log({"loss": float(is_resumed)}, step=int(is_resumed), commit=True)
    else:
        client.log_metric("loss", float(is_resumed), step=int(is_resumed))
    save(trackers)
    trackers.finish()


def be_killed(name):
    trackers = started(name)
    for step in range(3):
        trackers.log({"loss": float(step)}, step=step)
    save(trackers)
    os.kill(os.getpid(), signal.SIGKILL)


def evaluate_then_load(name):
    Path("dvclive/metrics.json").write_text("")  # as a kill leaves it while it is rewritten
    trackers = started(name)
    trackers.log({"first": 1.0}, step=0)
    load(trackers)
    trackers.log({"loss": 3.0}, step=3)
    trackers.finish()


def name_the_run_and_crash(name):
    os.environ["MLFLOW_RUN_ID"] = json.loads(STATE.read_text())["trackers"][name]["run"]
    client = importlib.import_module(name)
    trackers, draws = started(name), generators.mark()
    load(trackers)
    log_metrics = client.log_metrics
    client.log_metrics = lambda *args, **kwargs: (random.random(), log_metrics(*args, **kwargs))  # as in a retry
    trackers.log({"loss": 3.0})
    raise ValueError(f"the draws were kept: {generators.mark() == draws}")


def use_the_writer_alone(name):
    trackers = started(name, is_loaded_first=STATE.exists())
    steps = (2, 3) if STATE.exists() else (0, 1)
    for step in steps:
        trackers.get(name, unwrap=True).add_scalar("loss", step, step)
    save(trackers)
    trackers.get(name, unwrap=True).add_scalar("loss", 100, steps[-1] + 1)


def lose_the_run(name):
    STATE.write_text(json.dumps({"project": "digits", "trackers": {name: {"run": "0" * 24, "step": 2}}}))
    start_then_load(name)


def misspell_an_option(name):
    try:
        Trackers(name, "out", is_main=True).start("digits", init_kwargs={name: {"flush_sec": 1}})
    except RuntimeError as error:
        print(error, file=sys.stderr)


def write_to_a_url(name):
    import fsspec

    kind = fsspec.get_filesystem_class("memory")
    plain_open = kind._open
    kind._open = lambda self, path, mode, **more: plain_open(self, path, mode.replace("a", "w"), **more)  # as gcsfs
    trackers = Trackers(name, "memory://bucket", is_main=True)
    trackers.start("digits", {"lr": 0.5})
    for step in (1, 2):
        trackers.log({"loss": float(step)}, step=step)
    trackers.finish()
    fsspec.filesystem("memory").get("/bucket/digits", "out/digits", recursive=True)


def read(name):
    Path("runs.json").write_text(json.dumps(readers.read(name)))


SCENARIOS = {
    "resume": (exit_without_finishing, start_then_load, load_then_start),
    "direct": (call_the_client_directly, call_the_client_directly),
    "killed": (be_killed, start_then_load, lose_the_run),
    "early": (be_killed, evaluate_then_load),
    "crash": (be_killed, name_the_run_and_crash),
    "writer": (use_the_writer_alone, use_the_writer_alone),
    "url": (misspell_an_option, write_to_a_url),
}
STATUSES = {be_killed: -signal.SIGKILL, name_the_run_and_crash: 1}

if __name__ == "__main__":
    offline.refuse_connections()
    if sys.argv[1] in ("direct", "crash"):  # MLflow's files start much sooner than its default database
        os.environ.update(MLFLOW_TRACKING_URI="mlruns", MLFLOW_ALLOW_FILE_STORE="true")
    for act in (*SCENARIOS[sys.argv[1]], read):
        if (child := os.fork()) == 0:
            act(sys.argv[2])
            sys.exit()
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status == STATUSES.get(act, 0), f"{act.__name__} ended with {status}"
    os._exit(0)
