"""The process methods of `Accelerator`, and `paceline.testing.run`."""

import gc
import multiprocessing
import os
import sys
import time

import pytest
import torch
import torch.distributed as dist
from support import finish, free_port, on, running, write_script

from paceline import Accelerator, PacelineError
from paceline.testing import run


def test_each_process_knows_its_place():
    def script(a):
        return a.process_index, a.local_process_index, a.num_processes, a.is_main_process, a.is_last_process

    assert on(2, script) == [(0, 0, 2, True, False), (1, 1, 2, False, True)]


def test_main_process_goes_first(tmp_path):
    def script(accelerator):
        with accelerator.main_process_first():
            if accelerator.is_main_process:
                time.sleep(0.2)
                (tmp_path / "download").write_text("done")
            return (tmp_path / "download").read_text()

    assert on(3, script) == ["done"] * 3


def test_trigger_reaches_all_once():
    def script(accelerator):
        if accelerator.is_last_process:
            accelerator.set_trigger()
        return accelerator.check_trigger(), accelerator.check_trigger()

    assert on(2, script) == [(True, False)] * 2


def test_script_may_start_its_own_group():
    def script():
        dist.init_process_group("gloo")
        accelerator = Accelerator()
        return accelerator.transport, accelerator.reduce(1)

    assert run(script, 2) == [("shm", 2)] * 2


def test_new_accelerator_after_the_group_is_destroyed():
    def script(_):
        dist.destroy_process_group()
        return Accelerator().reduce(1)

    assert on(2, script) == [2, 2]


def test_only_end_training_may_follow_the_groups_end():
    def script(accelerator):
        accelerator.prepare(torch.nn.Linear(2, 2))
        dist.destroy_process_group()
        accelerator.end_training()
        with pytest.raises(PacelineError, match="destroy_process_group"):
            accelerator.wait_for_everyone()

    on(2, script)


def test_a_script_with_no_launcher_starts_its_own_group_twice(tmp_path):
    text = """
        import time, torch.distributed as dist
        from paceline import Accelerator

        for _ in range(2):
            dist.init_process_group("gloo")
            assert (accelerator := Accelerator()).reduce(1) == 2
            dist.destroy_process_group()
            time.sleep(0.5 * accelerator.process_index)  # torch itself needs the old store gone first
    """
    job = ["env", "WORLD_SIZE=2", "MASTER_ADDR=127.0.0.1", f"MASTER_PORT={free_port()}"]
    command = [sys.executable, write_script(tmp_path, text)]
    with running(*job, "RANK=0", *command) as first, running(*job, "RANK=1", *command) as second:
        for status, _, errors in map(finish, [first, second]):
            assert status == 0, errors


def test_run_reuses_processes_and_starts_each_job_clean():
    def dirty(_):
        torch.set_default_dtype(torch.float64)
        return os.getpid()

    pids = on(2, dirty)
    assert run(lambda: (os.getpid(), torch.get_default_dtype(), dist.is_initialized()), 2) == [
        (pid, torch.float32, False) for pid in pids
    ]


def test_run_raises_the_first_error_not_its_consequence():
    def script(accelerator):
        if accelerator.process_index == 1:
            raise KeyError("the cause")
        accelerator.wait_for_everyone()

    with pytest.raises(KeyError, match="the cause") as caught:
        on(2, script)
    assert "process 1" in caught.value.__notes__[0]


def test_run_reports_death_and_timeout():
    with pytest.raises(PacelineError, match="died with status 3"):
        run(os._exit, 1, args=[3])
    with pytest.raises(PacelineError, match="did not finish within"):
        run(time.sleep, 1, args=[60], timeout=0.5)


def test_forked_child_does_not_collect_a_closed_group():
    def script():
        gc.disable()
        try:
            garbage = [Accelerator(), torch.distributed.group.WORLD]
            garbage.append(garbage)
            torch.distributed.destroy_process_group()
            del garbage
            Accelerator()
            child = multiprocessing.get_context("fork").Process(target=gc.collect)
            child.start()
            child.join(10)
            child.kill()
            return child.exitcode
        finally:
            gc.enable()

    assert run(script, 2) == [0, 0]
