"""`paceline launch`, `torchrun` and plain `python`."""

import json
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
from support import PACELINE, launch, write_script

from paceline.runtime.cores import usable_core_count

REPORT = """
    import json, os, sys
    import psutil, torch
    from paceline import Accelerator

    accelerator = Accelerator(quiet=False)
    loader = accelerator.prepare(torch.utils.data.DataLoader(range(10), 5))
    ranks = accelerator.gather(accelerator.process_index)
    job = [psutil.Process(), psutil.Process().parent()]
    listening = [each.laddr.ip for process in job for each in process.net_connections() if each.status == "LISTEN"]
    accelerator.print(json.dumps([ranks, sys.argv[1:], torch.get_num_threads(), sorted(set(listening))]))
"""


def test_launch_starts_one_job_on_loopback_and_says_so(tmp_path, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    arguments = ["-n", "5", "--cpu", "a b", "${local_rank}", "$$HOME", "$(date);", "é", ""]
    job = launch("--num_processes", 2, "--mixed_precision", "BF16", write_script(tmp_path, REPORT), *arguments)
    assert json.loads(job.stdout) == [[0, 1], arguments, max(usable_core_count() // 2, 1), ["127.0.0.1"]]
    assert job.stderr == "paceline: 2 processes on cpu over shm, bf16, global batch 5 (3 + 2)\n"
    assert job.returncode == 0


def test_plain_python(tmp_path):
    job = subprocess.run([sys.executable, write_script(tmp_path, REPORT)], capture_output=True, text=True, check=True)
    assert json.loads(job.stdout)[0] == [0]
    assert job.stderr == "paceline: 1 process on cpu, fp32, global batch 5\n"


def test_torchrun(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--local-addr", "127.0.0.1"]
    job = subprocess.run([*torchrun, write_script(tmp_path, REPORT)], capture_output=True, text=True, check=True)
    assert json.loads(job.stdout)[0] == [0, 1]
    assert "2 processes on cpu over shm" in job.stderr


def test_two_jobs_at_once(tmp_path):
    command = [*PACELINE, "launch", "-n", "2", write_script(tmp_path, REPORT)]
    jobs = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(2)]
    assert [json.loads(job.communicate()[0])[0] for job in jobs] == [[0, 1]] * 2
    assert [job.returncode for job in jobs] == [0, 0]


@pytest.mark.parametrize(
    ("ending", "status", "words"),
    [("sys.exit(7)", 7, "failed with status 7"), ("os.kill(os.getpid(), 9)", 137, "was killed by SIGKILL")],
)
def test_failure_of_one_process_is_the_jobs(tmp_path, ending, status, words):
    text = f"""
        import os, sys, time
        if os.environ["RANK"] == "1":
            {ending}
        time.sleep(600)
    """
    job = launch("-n", 2, write_script(tmp_path, text))
    assert (job.returncode, job.stderr) == (status, f"paceline: process 1 {words}.\n")


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_stopping_the_launcher_stops_its_workers(tmp_path, stop):
    script = write_script(tmp_path, "import os, time; os.write(1, b'%d\\n' % os.getpid()); time.sleep(600)")
    with subprocess.Popen([*PACELINE, "launch", "-n", "2", script], stdout=subprocess.PIPE) as job:
        workers = [int(job.stdout.readline()) for _ in range(2)]
        time.sleep(0.3)
        os.kill(job.pid, stop)
    assert job.returncode == 128 + stop
    assert not any(map(psutil.pid_exists, workers))


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        ([], "Name a script"),
        (["missing.py"], "no script 'missing.py'"),
        (["-n", "0", __file__], "--num_processes is '0'"),
        (["-n", "100000", __file__], "more than the 1024"),
        (["--mixed_precision", "fp4", __file__], "one of no, bf16, fp16"),
        (["--mixed", "bf16", __file__], "--mixed"),
    ],
)
def test_bad_command_line(arguments, phrase):
    job = launch(*arguments)
    assert job.returncode == 2
    assert phrase in job.stderr
    assert "Traceback" not in job.stderr


def test_help_does_without_torch():
    job = subprocess.run([sys.executable, "-X", "importtime", *PACELINE[1:], "launch", "--help"], capture_output=True)
    assert b"--num_processes" in job.stdout
    assert b"torch" not in job.stderr
