"""`paceline launch`, `torchrun` and plain `python`."""

import json
import os
import socket
import subprocess
import sys
import time

import pytest
from support import PACELINE, finish, free_port, launch, launching, reads_stdout, write_script

from paceline.runtime.cores import usable_core_count

REPORT = """
    import json, os, sys
    import psutil, torch
    from paceline import Accelerator

    accelerator = Accelerator(quiet=False)
    loader = accelerator.prepare(torch.utils.data.DataLoader(range(10), 5))
    ranks = accelerator.gather(accelerator.process_index)
    job = [psutil.Process(), *psutil.Process().parents()[: 2 * (accelerator.num_processes > 1)]]
    listening = [each.laddr.ip for process in job for each in process.net_connections() if each.status == "LISTEN"]
    accelerator.print(json.dumps([ranks, sys.argv[1:], torch.get_num_threads(), sorted(set(listening))]))
"""


@reads_stdout
def test_launch_starts_one_job_on_loopback_and_says_so(tmp_path, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    arguments = ["-n", "5", "--cpu", "a b", "${local_rank}", "$$HOME", "$(date);", "é", ""]
    job = launch("--cpu", "--num_processes", 2, "--mixed_precision", "BF16", write_script(tmp_path, REPORT), *arguments)
    assert json.loads(job.stdout) == [[0, 1], arguments, max(usable_core_count() // 2, 1), ["127.0.0.1"]]
    assert job.stderr == "paceline: 2 processes on cpu over shm, bf16, global batch 5 (3 + 2)\n"
    assert job.returncode == 0


@reads_stdout
def test_plain_python(tmp_path):
    job = subprocess.run([sys.executable, write_script(tmp_path, REPORT)], capture_output=True, text=True, check=True)
    assert json.loads(job.stdout)[0] == [0]
    assert job.stderr == "paceline: 1 process on cpu, fp32, global batch 5\n"


def test_a_loop_may_be_open_at_exit(tmp_path):
    text = """
        import torch
        from paceline import Accelerator
        batches = iter(Accelerator().prepare(torch.utils.data.DataLoader(range(10), 2)))
        next(batches)
    """
    assert subprocess.run([sys.executable, write_script(tmp_path, text)], capture_output=True).stderr == b""


@reads_stdout
def test_torchrun(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--local-addr", "127.0.0.1"]
    job = subprocess.run([*torchrun, write_script(tmp_path, REPORT)], capture_output=True, text=True, check=True)
    assert json.loads(job.stdout)[0] == [0, 1]
    assert "2 processes on cpu over shm" in job.stderr


@reads_stdout
def test_two_jobs_at_once(tmp_path):
    command = [*PACELINE, "launch", "-n", "2", write_script(tmp_path, REPORT)]
    jobs = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(2)]
    assert [json.loads(job.communicate()[0])[0] for job in jobs] == [[0, 1]] * 2
    assert [job.returncode for job in jobs] == [0, 0]


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        ([], "Name a script"),
        (["missing.py"], "no script 'missing.py'"),
        (["-n", "0", __file__], "--num_processes is '0'"),
        (["-n", "100000", __file__], "more than the 1024"),
        (["--mixed_precision", "fp4", __file__], "one of no, bf16, fp16"),
        (["--mixed", "bf16", __file__], "--mixed"),
        (
            ["--num_proceses=2", __file__],
            "--num_proceses is not a flag of `paceline launch`. Did you mean --num_processes?",
        ),
        (["--no-cpu", "--multi_gpu", __file__], "--multi_gpu asks for GPUs, but none can be seen"),
        (["--no-cpu", "--gpu_ids", "98,99", __file__], "--gpu_ids is 98,99, but 0 of these"),
        (["--cpu", "--multi_gpu", __file__], "--cpu asks for the CPU. The flag --multi_gpu asks for GPUs"),
        (["--gpu_ids", "0;reboot", __file__], "different ids such as 0,1"),
        (["-n", "3", "--shard", "2", __file__], "shard 2 takes a multiple of 2 processes, but the job has 3"),
        (["--fsdp_sharding_strategy", "FULL_SHARD", __file__], "has no effect without --use_fsdp"),
        (["--tpu", __file__], "--tpu asks for a TPU"),
        (["--use_megatron_lm", __file__], "asks for Megatron-LM"),
        (["--aws_secret_access_key", "x", __file__], "asks for Amazon SageMaker"),
        (["--rdzv_backend", "etcd", __file__], "one of static, c10d"),
        (["--num_machines", "2", __file__], "needs --main_process_ip"),
        (["--num_machines", "2", "--machine_rank", "2", __file__], "numbered from 0"),
        (["--num_machines", "2", "--main_process_ip", "localhost", "-n", "3", __file__], "counts all machines"),
        (["--main_process_ip", "localhost:1", __file__], "without a port"),
        (["-m", "no_such_module"], "no module 'no_such_module'"),
        (["--no_python", "no-such-program"], "no program 'no-such-program'"),
        (["-m", "--no_python", "env"], "Give one of them"),
        (["--log_dir", __file__, __file__], "Cannot write logs in"),
    ],
)
def test_bad_command_line(arguments, phrase):
    job = launch(*arguments, env=os.environ | {"CUDA_VISIBLE_DEVICES": "-1"})
    assert job.returncode == 2
    assert phrase in job.stderr
    assert "Traceback" not in job.stderr


def test_help_does_without_torch():
    job = subprocess.run([sys.executable, "-X", "importtime", *PACELINE[1:], "launch", "--help"], capture_output=True)
    assert b"--num_processes" in job.stdout
    assert b"torch" not in job.stderr


def test_a_program_gets_torchruns_variables():
    names = "$RANK $LOCAL_RANK $WORLD_SIZE $LOCAL_WORLD_SIZE $GROUP_RANK $ROLE_NAME $MASTER_ADDR $CUDA_VISIBLE_DEVICES"
    flags = ["--cpu", "--gpu-ids", "[3, 1]", "--role", "a;b", "--num_cpu_threads_per_process", 7, "--no_python"]
    job = launch("-n", 2, *flags, "sh", "-c", f"echo {names} $OMP_NUM_THREADS", check=True)
    assert sorted(job.stdout.splitlines()) == [f"{rank} {rank} 2 2 0 a;b 127.0.0.1 3,1 7" for rank in range(2)]


def test_accelerates_flags_are_taken_when_they_ask_for_nothing_that_is_lacking():
    flags = (
        "--debug --same_network --monitor_interval 5 --dynamo_backend no --no_tpu_cluster --main-training-function f"
    )
    flags += " --num-machines 1 --machine_rank 0 --rdzv_conf timeout=9 --main_process_port 0 --enable_cpu_affinity -q"
    job = launch(*flags.split(), "--no-python", "echo", "ran")
    assert (job.returncode, job.stdout, job.stderr) == (0, "ran\n", "")


def test_one_machine_uses_the_port_it_is_given_unless_that_is_busy():
    port, command = free_port(), ["--no_python", "printenv", "MASTER_PORT"]
    assert launch("--main_process_port", port, *command).stdout == f"{port}\n"
    with socket.create_server(("127.0.0.1", port)):
        job = launch("--main_process_port", port, *command, check=True)
    assert int(job.stdout) != port and f"cannot use port {port}" in job.stderr


def test_script_reads_standard_input(tmp_path):
    assert launch(write_script(tmp_path, "print(input()[::-1])"), input="abc\n").stdout == "cba\n"


def test_logs_and_labels(tmp_path):
    text = """
        import os, sys
        rank = os.environ["RANK"]
        sys.stdout.write(f"one {rank}\\ntwo {rank}\\n" * 10_000)
        sys.stderr.write(f"note {rank}\\n")
    """
    script, logs = write_script(tmp_path, text), tmp_path / "new" / "logs"
    job = launch("-n", 2, "--log_dir", logs, "--tee", 1, script, check=True)
    labelled = [f"[{rank}] {word} {rank}" for rank in range(2) for word in ("one", "two") for _ in range(10_000)]
    assert (sorted(job.stdout.splitlines()), sorted(job.stderr.splitlines())) == (labelled, ["note 0", "note 1"])
    launch("--log_dir", logs, write_script(tmp_path, "raise ValueError('boom')"))
    first, second = ((logs / f"process_{rank}.log").read_text() for rank in range(2))
    assert second.replace("note 1\n", "") == "one 1\ntwo 1\n" * 10_000
    assert first.count("one 0") >= 9_999 and first.endswith("ValueError: boom\n")


def test_labelled_output_waits_for_a_slow_reader_and_ends_with_it(tmp_path):
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    script = write_script(tmp_path, "import itertools\nfor number in itertools.count(): print(number)")
    with launching("--tee", 1, script, stdout=writing) as job:
        os.close(writing)
        time.sleep(2)
        with os.fdopen(reading) as lines:
            assert all(next(lines) == f"[0] {number}\n" for number in range(30_000))
        assert "BrokenPipeError" in finish(job)[2]


RPC = """
    import os
    import torch
    import torch.distributed.rpc as rpc
    from paceline import Accelerator

    def scaled(tensor):
        return tensor * int(os.environ["RANK"]) * 7

    accelerator = Accelerator()
    rpc.init_rpc(f"worker{accelerator.process_index}", rank=accelerator.process_index, world_size=2)
    if accelerator.is_main_process:
        print(rpc.rpc_sync("worker1", scaled, (torch.ones(2),)).tolist())
    rpc.shutdown()
    accelerator.print(accelerator.reduce(1))
"""


@pytest.mark.parametrize("start", ["--fork", "--no-fork"])
@reads_stdout
def test_rpc(tmp_path, start):
    job = launch("-n", 2, start, write_script(tmp_path, RPC))
    assert (job.returncode, job.stdout) == (0, "[7.0, 7.0]\n2\n"), job.stderr


@reads_stdout
def test_script_with_plain_torch_distributed_starts_afresh_after_a_restart(tmp_path):
    text = """
        import os
        import torch, torch.distributed as dist

        dist.init_process_group("gloo")
        dist.all_reduce(total := torch.ones(1))
        attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
        assert attempt == 1 or dist.get_rank() == 0, "not yet"
        dist.barrier()
        os.write(1, b"%d %d\\n" % (attempt, total.item()))
        dist.destroy_process_group()
    """
    job = launch("-n", 2, "--max_restarts", 3, write_script(tmp_path, text))
    assert (job.returncode, job.stdout) == (0, "1 2\n" * 2)
    assert job.stderr.endswith("AssertionError: not yet\npaceline: restart 1 of 3.\n")


def test_restarts_run_out():
    job = launch("--max_restarts", 2, "--no_python", "sh", "-c", "echo $TORCHELASTIC_RESTART_COUNT; exit 3")
    assert (job.returncode, job.stdout) == (3, "0\n1\n2\n")
