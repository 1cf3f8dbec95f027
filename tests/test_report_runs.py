"""Real jobs with a planted cause, from their accounting to the finding."""

import signal
import time

import psutil
import pytest
from reported import found, summary_of
from support import finish, ids, launch, launching, network, on, wait_until, write_script
from torch.optim import SGD

from paceline.report.timing import SILENCE

pytestmark = pytest.mark.integration
STEP = 0.015  # seconds, spent asleep so that a busy machine slows no process more than another


def train(accelerator, seconds, loading=(0, 0), working=(0, 0), saves_every=None):
    """`loading` and `working` are each process's extra seconds for a batch."""
    rank, model = accelerator.process_index, network()
    loader = ids(10**5, 8, collate_fn=lambda batch: time.sleep(loading[rank]) or batch)
    model, optimizer, loader = accelerator.prepare(model, SGD(model.parameters(), lr=0.01), loader)
    accelerator.register_for_checkpointing(SlowToSave())
    began = None
    for step, batch in enumerate(loader, 1):
        time.sleep(STEP + working[rank])
        accelerator.backward(model(model[0].weight.new_ones(len(batch), 4)).square().mean())
        optimizer.step()
        optimizer.zero_grad()
        if saves_every and step % saves_every == 0:
            accelerator.save_state()
        began = began or time.monotonic()
        if step % 5 == 0 and accelerator.broadcast(time.monotonic() > began + seconds):
            break
    accelerator.end_training()


class SlowToSave:
    def state_dict(self):
        time.sleep(0.05)
        return {}

    def load_state_dict(self, state):
        pass


@pytest.mark.parametrize(
    ("planted", "expected"),
    [
        ({}, []),
        ({"loading": (0, 0.03)}, [("loader", (1,))]),
        ({"loading": (0.03, 0.03)}, [("loader", (0, 1))]),
        ({"working": (0, 0.04)}, [("straggler", (1,))]),
        ({"saves_every": 5}, [("checkpoints", ())]),
    ],
    ids=["healthy", "one slow loader", "all loaders slow", "straggler", "frequent checkpoints"],
)
@pytest.mark.alone
def test_a_planted_cause_is_found(tmp_path, planted, expected):
    on(2, lambda accelerator: train(accelerator, 3.5, **planted), project_dir=tmp_path)
    summary = summary_of(tmp_path)
    assert len(summary.judged) == 2 and summary.state(summary.latest) == "ended"
    assert found(tmp_path) == expected, summary.split_table()


SCRIPT = """
    import os, sys, time
    from pathlib import Path
    from paceline import Accelerator

    accelerator = Accelerator(log_with="jsonl", project_dir=Path(__file__).parent)
    accelerator.init_trackers("run")
    Path(__file__).with_name(f"{accelerator.process_index}.pid").write_text(str(os.getpid()))
    for step in range(int(sys.argv[1])):
        accelerator.log({"loss": 1 / (1 + step)})
        accelerator.wait_for_everyone()
        time.sleep(0.01)
    if accelerator.is_last_process:
        raise ValueError("planted")
    accelerator.wait_for_everyone()
"""


def test_a_run_that_fails_and_is_restarted(tmp_path):
    assert launch("-n", 2, "--max_restarts", 1, write_script(tmp_path, SCRIPT), 3, timeout=100).returncode
    crash, restarts = summary_of(tmp_path).findings
    assert crash.fact.startswith("Process 1 failed") and crash.fact.endswith("ValueError: planted")
    assert restarts.fact.startswith("The job was restarted once") and "ValueError: planted" in restarts.fact


def test_a_run_that_is_live_and_then_killed(tmp_path):
    with launching("-n", 2, write_script(tmp_path, SCRIPT), 10**6) as job:
        wait_until(lambda: len([*tmp_path.glob("timing/*/[01].json"), *tmp_path.glob("logs/*")]) == 3)
        wait_until(lambda: any(run.pairs for run in summary_of(tmp_path).runs))
        live = summary_of(tmp_path)
        workers = [psutil.Process(int((tmp_path / f"{rank}.pid").read_text())) for rank in range(2)]
        for number in (signal.SIGSTOP, signal.SIGKILL):  # so that neither can note the other's end
            for worker in workers:
                worker.send_signal(number)
        finish(job)
    assert (live.state(live.latest), live.findings) == ("running", [])
    assert found(tmp_path, now=time.time() + SILENCE + 1) == [("crash", (0, 1))]
    assert summary_of(tmp_path).runs[0].curve("loss").values[0] == 1
