"""Signals reach `should_stop`, and end a script that never asks."""

import json
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from multiprocessing import forkserver

import psutil
import pytest
from support import PACELINE, ids, is_gone, on, wait_until, write_script

from paceline.config.signals import STOP_SIGNALS

pytestmark = pytest.mark.integration
SCRIPT = """
    import json, os, sys, time, torch
    from paceline import Accelerator

    def main(folder, asks):
        accelerator = Accelerator(project_dir=folder)
        model = torch.nn.Linear(1, 1)
        loader = torch.utils.data.DataLoader(torch.arange(1e5)[:, None], 2, num_workers=1)
        model, optimizer, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0), loader)
        accelerator.load_state()
        seen = []
        if asks != "never" and not accelerator.should_stop:
            list(accelerator.prepare(torch.utils.data.DataLoader(range(2), 2, num_workers=1)))  # whose worker ends
        for x in loader:
            accelerator.backward(model(x).mean())
            optimizer.step()
            seen += accelerator.gather(x).flatten().tolist()
            if len(seen) == 10:
                accelerator.print("running", flush=True)
            if asks != "never" and accelerator.should_stop:
                break
        time.sleep({"once": 600}.get(asks, 0.5))
        accelerator.save_state()
        os.write(1, json.dumps([seen[0], seen[-1]]).encode() + b"\\n")

    if __name__ == "__main__":
        main(*sys.argv[1:])
"""
LAUNCH = [*PACELINE, "launch", "-n", "2"]


def is_multiprocessings(process):
    """Its fork server, that one's workers, or its resource tracker."""
    return any("from multiprocessing." in argument for argument in process.cmdline())


def interrupt(folder, starter, send, asks="always"):
    with subprocess.Popen([*starter, write_script(folder, SCRIPT), folder, asks], stdout=subprocess.PIPE) as job:
        family = [psutil.Process(job.pid)]
        try:
            assert job.stdout.readline() == b"running\n"
            family += family[0].children(recursive=True)
            servers = [each for each in family if is_multiprocessings(each) and not is_multiprocessings(each.parent())]
            send(family)
            output = job.communicate(timeout=60)[0]
            assert not [each for each in family if each not in servers and not is_gone(each)]
            wait_until(lambda: all(map(is_gone, servers)), 5)  # they end on seeing that the script has
        finally:
            for each in filter(psutil.Process.is_running, family):
                each.kill()
    return job.returncode, list(map(json.loads, output.splitlines()))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_one_processes_signal_stops_all_at_the_same_step(number):
    def script(accelerator):
        for step in range(10):
            if accelerator.should_stop:
                return step, accelerator.should_stop
            if step == 3 and accelerator.is_last_process:
                os.kill(os.getpid(), number)
        return None

    assert on(3, script) == [(4, True)] * 3
    assert on(3, lambda accelerator: accelerator.should_stop) == [False] * 3


def test_warning_signal_is_kept_for_the_first_question():
    def script(accelerator):
        os.kill(os.getpid(), signal.SIGUSR1)
        return accelerator.should_stop

    assert on(2, script) == [True, True]


def test_scripts_own_handler_still_runs():
    def script(accelerator):
        heard = []
        before = signal.signal(signal.SIGTERM, lambda *_: heard.append(1))
        try:
            first = accelerator.should_stop
            os.kill(os.getpid(), signal.SIGTERM)
            return first, accelerator.should_stop, heard
        finally:
            signal.signal(signal.SIGTERM, before)

    assert on(1, script) == [(False, True, [1])]


def test_job_saves_and_leaves_and_goes_on_with_the_next_sample(tmp_path, capfd):
    following = 0
    for starter, send in [
        (LAUNCH, lambda family: family[0].terminate()),
        (LAUNCH, lambda family: family[0].send_signal(signal.SIGUSR1)),
        (LAUNCH, lambda family: [each.terminate() for each in family]),  # as SLURM and systemd do
        ([sys.executable], lambda family: [each.send_signal(number) for each in family for number in STOP_SIGNALS]),
    ]:
        status, ranges = interrupt(tmp_path, starter, send)
        assert status == 0 and ranges == ranges[:1] * (2 if starter is LAUNCH else 1) and ranges[0][0] == following
        following = ranges[0][1] + 1
        assert "resource_tracker" not in capfd.readouterr().err


@pytest.mark.parametrize(("starter", "status"), [(LAUNCH, 143), ([sys.executable], -signal.SIGTERM)])
def test_script_that_never_asks_ends_on_sigterm(tmp_path, starter, status):
    def send(family):
        family[0].terminate()
        psutil.wait_procs(family[1:], 15)  # a loader worker takes seconds to notice

    assert interrupt(tmp_path, starter, send, "never") == (status, [])


def test_second_sigterm_ends_a_script_that_does_not_leave(tmp_path):
    def send(family):
        family[0].terminate()
        time.sleep(5.5)
        family[0].terminate()

    assert interrupt(tmp_path, LAUNCH, send, "once") == (143, [])


def test_grace_period_ends_a_script_that_does_not_leave(tmp_path, capfd):
    assert interrupt(tmp_path, [*LAUNCH, "--grace_period", "0.5"], lambda family: family[0].terminate(), "once") == (
        143,
        [],
    )
    assert "had not ended in time after SIGTERM, and was killed" in capfd.readouterr().err


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_workers_that_are_still_starting_survive_and_other_children_do_not(method):
    def script(accelerator):
        assert not accelerator.should_stop
        forkserver._forkserver._stop()  # an earlier test's
        batches = iter(accelerator.prepare(ids(4, 2, num_workers=1, multiprocessing_context=method)))
        for worker in multiprocessing.active_children():
            worker.terminate()
        (other := multiprocessing.get_context(method).Process(target=time.sleep, args=[60])).start()
        other.terminate()
        other.join()
        return len(list(batches)), other.exitcode

    assert on(1, script) == [(2, -signal.SIGTERM)]
