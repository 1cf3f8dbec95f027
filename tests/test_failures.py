"""A job that goes wrong says why, and leaves nothing behind."""

import os
import signal
import sys

import psutil
import pytest
import torch
from support import errors, finish, is_gone, launch, launching, network, wait_until, write_script

pytestmark = pytest.mark.integration
# Process 1 runs the statement in its arguments, from line 7, while the others gather at line 8.
ONE_STRAYS = """
    import ctypes, os, sys, time
    import torch
    from paceline import Accelerator
    accelerator = Accelerator()
    model = accelerator.prepare(torch.nn.Linear(1, 1))
    if accelerator.process_index == 1: exec(sys.argv[1])
    else: accelerator.gather(1)
"""


def stray(folder, statement, *flags):
    job = launch("-n", 3, *flags, write_script(folder, ONE_STRAYS), statement)
    return job.returncode, job.stderr


@pytest.mark.parametrize("flags", [["--transport", "shm"], ["--transport", "gloo", "--no-fork"]])
def test_crash_gives_one_report_with_its_traceback_last(tmp_path, flags):
    status, report = stray(tmp_path, "import atexit; atexit.register(print, 'late', file=sys.stderr); 1 / 0", *flags)
    assert status == 1 and report.startswith("late\npaceline: process 1 failed:\nTraceback (most recent call last):\n")
    assert report.count("Traceback") == 1 and report.endswith("ZeroDivisionError: division by zero\n")
    assert report.splitlines()[3].endswith('script.py", line 7, in <module>')


def test_crash_outranks_the_errors_that_torch_raises_on_the_others(tmp_path):
    text = """
        import os
        import torch.distributed as dist
        dist.init_process_group("gloo")
        dist.barrier()
        os.kill(os.getpid(), 9) if dist.get_rank() == 1 else dist.barrier()
    """
    job = launch("-n", 2, write_script(tmp_path, text))
    assert job.returncode == 137 and job.stderr.endswith("paceline: process 1 was killed by SIGKILL.\n")


@pytest.mark.parametrize(
    ("ending", "status", "words"),
    [
        ("sys.exit(7)", 7, "failed with status 7 at script.py:4.\n"),
        ("sys.exit('no data')", 1, "failed with status 1 at script.py:4:\nno data\n"),
        ("os._exit(3)", 3, "failed with status 3.\n"),
        ("os.kill(os.getpid(), 9)", 137, "was killed by SIGKILL.\n"),
        ("os.abort()", 134, 'was killed by SIGABRT:\n  File "{}", line 4, in <module>\n    os.abort()\n'),
    ],
)
def test_failure_of_one_process_is_the_jobs(tmp_path, ending, status, words):
    text = f"""
        import os, sys, time
        if os.environ["RANK"] == "1":
            {ending}
        time.sleep(600)
    """
    job = launch("-n", 2, script := write_script(tmp_path, text))
    assert (job.returncode, job.stderr) == (status, f"paceline: process 1 {words.format(script)}")


def test_cause_that_closes_its_group_on_the_way_out_is_still_the_cause(tmp_path):
    text = """
        import time
        import torch.distributed as dist
        dist.init_process_group("gloo")
        rank = dist.get_rank()
        try:
            dist.barrier()
            assert rank == 0, "boom"
            dist.barrier()
        finally:
            dist.destroy_process_group()
            time.sleep(rank)
    """
    report = launch("-n", 2, write_script(tmp_path, text)).stderr
    assert report.startswith("paceline: process 1 failed:") and report.endswith("AssertionError: boom\n")


def test_failed_process_that_does_not_exit_is_named_and_ctrl_c_keeps_its_error(tmp_path):
    text = "import threading, time; threading.Thread(target=time.sleep, args=[600]).start(); raise ValueError('boom')"
    with launching(write_script(tmp_path, text)) as job:
        assert job.stderr.readline() == "paceline: process 0 failed: ValueError: boom\n"
        job.send_signal(signal.SIGINT)
        assert job.wait(60) == 130 and job.stderr.read().endswith("ValueError: boom\n")


def test_scripts_own_log_gets_the_traceback(tmp_path):
    job = launch(write_script(tmp_path, "import sys; sys.stderr = open('log', 'w'); 1 / 0"), cwd=tmp_path)
    assert "ZeroDivisionError" in job.stderr and "ZeroDivisionError" in (tmp_path / "log").read_text()


def test_a_childs_crash_is_not_its_parents(tmp_path):
    text = "import os\nif not os.fork(): os.abort()\nos.wait(); os.kill(os.getpid(), 9)"
    job = launch(write_script(tmp_path, f"import warnings; warnings.simplefilter('ignore')\n{text}"))
    assert job.stderr == "paceline: process 0 was killed by SIGKILL.\n"


def test_program_under_a_shell_script_has_time_to_save(tmp_path):
    text = """
        import signal, sys, time
        signal.signal(signal.SIGTERM, lambda *_: (time.sleep(2), print("saved"), sys.exit()))
        print("running", flush=True)
        time.sleep(600)
    """
    with launching("--no_python", "sh", "-c", '"$@"; true', "sh", sys.executable, write_script(tmp_path, text)) as job:
        job.stdout.readline()
        job.terminate()
        assert finish(job)[:2] == (143, "saved\n")


def test_syntax_error_is_shown_once(tmp_path):
    job = launch("-n", 3, write_script(tmp_path, "x = (1,\n"))
    assert job.returncode == 1 and job.stderr.count("SyntaxError") == 1


def test_scripts_own_exception_hook_runs(tmp_path):
    text = "import sys; earlier = sys.excepthook; sys.excepthook = lambda *e: (print('seen'), earlier(*e)); 1 / 0"
    job = launch(write_script(tmp_path, text))
    assert (job.stdout, job.stderr.count("Traceback")) == ("seen\n", 1)


def test_lack_of_memory_is_named(tmp_path, small_memory):
    text = "import os, time; time.sleep(600) if os.environ['RANK'] == '0' else [b'x' * 2**26 for _ in range(64)]"
    job = launch("-n", 2, write_script(tmp_path, text), preexec_fn=lambda: small_memory.write_text("0"))
    assert (job.returncode, job.stderr) == (137, "paceline: process 1 was killed by the kernel for lack of memory.\n")


@pytest.mark.parametrize("transport", ["shm", "gloo"])
def test_different_collectives_name_both_call_sites(tmp_path, transport):
    status, report = stray(tmp_path, "accelerator.backward(model(torch.ones(1)).sum())", "--transport", transport)
    assert status == 1 and report.count("Traceback") == 1
    assert "processes 0, 2: gather at script.py:8\n  process 1: backward at <string>:1, from script.py:7\n" in report


@pytest.mark.parametrize("transport", ["shm", "gloo"])
@pytest.mark.parametrize("call", ["save_state", "batch_norm"])
def test_any_of_pacelines_calls_against_another(tmp_path, transport, call):
    def script(accelerator):
        model = accelerator.prepare(network(torch.nn.BatchNorm1d(5)))
        loss = model(torch.ones(2, 4).double()).mean()
        if accelerator.is_main_process:
            accelerator.save_state(tmp_path) if call == "save_state" else model(torch.ones(2, 4).double())
        accelerator.backward(loss)

    line = script.__code__.co_firstlineno
    for message in errors(2, script, transport=transport):
        assert f"test_failures.py:{line + 4}" in message.split("process 1: backward at ")[0]
        assert f"test_failures.py:{line + 5}" in message.split("process 1: backward at ")[1]


@pytest.mark.parametrize(("transport", "statement"), [("shm", "pass"), ("gloo", "sys.exit()")])
def test_process_that_has_ended_is_named_with_where_each_was(tmp_path, transport, statement):
    status, report = stray(tmp_path, statement, "--transport", transport)
    where = "with status 0" if statement == "pass" else "at <string>:1, from script.py:7"
    assert status == 1 and report.startswith(f"paceline: process 1 had ended {where}.\n")
    assert "in gather at script.py:8" in report.splitlines()[-1]


@pytest.mark.parametrize(
    ("transport", "statement", "state"),
    [
        ("shm", "time.sleep(600)", "not waiting\n"),
        ("gloo", "ctypes.PyDLL(None).system(b'sleep 600')", "in native code\n"),  # which holds the GIL
    ],
)
def test_stall_is_shown_by_stack_and_the_job_ends_at_the_timeout(tmp_path, transport, statement, state):
    status, report = stray(tmp_path, statement, "--transport", transport, "--stall_seconds", 1.5, "--timeout", 5.5)
    place = f'    File "{tmp_path / "script.py"}", line'
    assert report.count("for the others. Where each one is:\n") == 1
    assert f"  processes 0, 2: waiting\n{place} 8, in <module>\n      else: accelerator.gather(1)\n" in report
    assert f"  process 1: {state}{place} 7, in <module>\n" in report
    assert status == 1 and "did not come within" in report.splitlines()[-1]


def test_a_wait_that_recurs_is_shown_once_and_many_short_ones_never(tmp_path):
    text = """
        import time
        from paceline import Accelerator
        accelerator = Accelerator()
        for seconds in [2, 2]:
            time.sleep(seconds * accelerator.process_index)
            accelerator.wait_for_everyone()
        for _ in range(20):
            time.sleep(0.1 * accelerator.process_index)
            accelerator.gather(1)
    """
    job = launch("-n", 2, "--stall_seconds", 1, write_script(tmp_path, text), check=True)
    assert job.stderr.count("Where each one is") == 1 and "gather" not in job.stderr


WITH_DESCENDANTS = """
    import os, signal, subprocess, time
    import torch
    from paceline import Accelerator

    if __name__ == "__main__":
        accelerator = Accelerator()
        assert not accelerator.should_stop  # so that SIGTERM alone ends neither this process nor its loader's
        batches = iter(accelerator.prepare(torch.utils.data.DataLoader(range(100), 2, num_workers=2)))
        next(batches)
        daemon = subprocess.check_output("trap '' TERM INT; setsid sleep 600 >&- 2>&- & echo $!", shell=True)
        os.write(1, daemon)
        time.sleep(600)
"""


def test_a_worker_that_runs_an_unguarded_script_again_is_an_error_and_no_hang(tmp_path):
    text = """
        import torch
        from paceline import Accelerator

        loader = torch.utils.data.DataLoader(range(4), 2, num_workers=1, multiprocessing_context="forkserver")
        list(Accelerator().prepare(loader))
    """
    job = launch("-n", 2, write_script(tmp_path, text))
    assert job.returncode == 1 and "A loader worker has imported the script" in job.stderr


@pytest.mark.parametrize(
    ("stop", "status"),
    [
        (lambda job: job.send_signal(signal.SIGKILL), -9),
        (lambda job: os.killpg(job.pid, signal.SIGKILL), -9),
        (lambda job: os.killpg(job.pid, signal.SIGINT), 130),
        (lambda job: job.send_signal(signal.SIGHUP), -1),
    ],
    ids=["SIGKILL", "SIGKILL to the group", "Ctrl-C", "a closed terminal"],
)
def test_no_descendant_outlives_the_launcher(tmp_path, stop, status):
    with launching("-n", 2, write_script(tmp_path, WITH_DESCENDANTS), start_new_session=True) as job:
        daemons = {psutil.Process(int(job.stdout.readline())) for _ in range(2)}
        family = {*psutil.Process(job.pid).children(recursive=True), *daemons}
        assert len(family) >= 1 + 2 * (1 + 2 + 1)
        stop(job)
        assert job.wait(60) == status
        wait_until(lambda: all(map(is_gone, family)), 0 if status == 130 else 10)
        if status == 130:
            report = job.stderr.read()
            assert report.count("Traceback") <= 2 and report.endswith("KeyboardInterrupt\n")


SLEEPS = (
    "import os, signal, time; signal.signal(2, signal.SIG_IGN); os.write(1, b'%d\\n' % os.getpid()); time.sleep(600)"
)


def test_second_ctrl_c_kills(tmp_path):
    with launching(write_script(tmp_path, SLEEPS)) as job:
        worker = psutil.Process(int(job.stdout.readline()))
        job.send_signal(signal.SIGINT)
        assert "Ctrl-C again" in job.stderr.readline()
        job.send_signal(signal.SIGINT)
        assert finish(job, 15)[0] == 130 and is_gone(worker)


def test_ctrl_z_suspends_the_workers_too(tmp_path):
    with launching(write_script(tmp_path, SLEEPS)) as job:
        both = [psutil.Process(int(job.stdout.readline())), psutil.Process(job.pid)]
        for number, status in ((signal.SIGTSTP, psutil.STATUS_STOPPED), (signal.SIGCONT, psutil.STATUS_SLEEPING)):
            job.send_signal(number)
            wait_until(lambda: all(each.status() == status for each in both))  # noqa: B023
        job.terminate()
        assert finish(job)[0] == 143


def test_killed_keeper_ends_the_job(tmp_path):
    with launching(write_script(tmp_path, SLEEPS)) as job:
        worker = psutil.Process(int(job.stdout.readline()))
        worker.parent().kill()
        assert finish(job) == (1, "", "paceline: the parent of this machine's processes was killed by SIGKILL.\n")
        wait_until(lambda: is_gone(worker))
