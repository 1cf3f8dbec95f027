"""Jobs on several machines, each in namespaces of its own."""

import json
import sys
import time

import psutil
import pytest
import trainee
from hosts import cluster
from support import PACELINE, finish, wait_until, write_script
from trainee import assert_trained_as_one_process

pytestmark = pytest.mark.integration
TRAINEE = trainee.__file__


@pytest.fixture
def hosts(tmp_path):
    with cluster(tmp_path, "ash", "birch") as machines:
        yield machines


def static(hosts, *arguments):
    common = ["--num_machines", len(hosts), "--main_process_ip", hosts[0].name]
    return [host.launch("--machine_rank", rank, *common, *arguments) for rank, host in enumerate(hosts)]


def elastic(host, *arguments):
    return host.launch("--num_machines", "1:2", "--main_process_ip", "10.77.0.1", "-n", 4, *arguments)


def test_two_hosts_of_two_processes_train_as_one_process(hosts, tmp_path):
    assert [finish(job) for job in static(hosts, "-n", 4, TRAINEE, tmp_path)] == [(0, "", "")] * 2
    result = assert_trained_as_one_process(tmp_path)
    assert (result["transport"], result["local_ranks"]) == ("shm+gloo", [0, 1, 0, 1])


def test_hosts_may_differ_in_size(hosts, tmp_path):
    common = ["--num_machines", 2, "--main_process_ip", hosts[0].address, "--rdzv_backend", "c10d", "--machine_rank", 0]
    jobs = [hosts[at].launch(*common, "--processes_per_machine", n, TRAINEE, tmp_path) for at, n in ((1, 3), (0, 1))]
    assert [finish(job) for job in jobs] == [(0, "", "")] * 2
    assert assert_trained_as_one_process(tmp_path)["local_ranks"] == [0, 0, 1, 2]


def test_one_copy_of_the_gradients_crosses_the_network(hosts, tmp_path):
    text = """
        import psutil, torch
        from paceline import Accelerator

        accelerator = Accelerator()
        model = accelerator.prepare(torch.nn.Linear(2000, 1000, bias=False))
        accelerator.wait_for_everyone()
        before = psutil.net_io_counters(pernic=True)
        for _ in range(3):
            accelerator.backward(model(torch.ones(1, 2000)).sum())
        accelerator.wait_for_everyone()
        after = psutil.net_io_counters(pernic=True)
        assert model.weight.grad.eq(12).all()
        accelerator.print([(after[nic].bytes_sent - before[nic].bytes_sent) / (3 * 8e6) for nic in ("cable", "lo")])
    """
    for job in static(hosts, "-n", 4, write_script(tmp_path, text)):
        assert json.loads(finish(job)[1]) == pytest.approx([1, 0], abs=0.06)


@pytest.mark.parametrize("is_silent", [False, True])
def test_job_goes_on_from_its_checkpoint_when_a_host_is_killed(hosts, tmp_path, is_silent):
    main, other = (elastic(host, "--timeout", 12, TRAINEE, tmp_path, 4) for host in hosts)
    wait_until((tmp_path / "holding").exists)
    if is_silent:  # as when its power fails
        hosts[1].cut()
    other.kill()
    status, _, errors = finish(main)
    how = "it has been silent for 6 s" if is_silent else "its launcher has ended"
    assert status == 0
    assert errors.endswith(f"paceline: lost machine 1, birch: {how}.\npaceline: starting again on 1 machine.\n")
    result = assert_trained_as_one_process(tmp_path)
    assert (result["is_resumed"], result["local_ranks"]) == (True, [0, 1])


def test_job_grows_when_a_host_comes(hosts, tmp_path):
    main = elastic(hosts[0], "--last_call_timeout", 0.1, TRAINEE, tmp_path, 2)
    wait_until((tmp_path / "holding").exists)
    assert finish(elastic(hosts[1], TRAINEE, tmp_path, 2))[0] == 0
    status, _, errors = finish(main)
    assert status == 0 and errors.endswith("paceline: starting again on 2 machines.\n")
    result = assert_trained_as_one_process(tmp_path)
    assert (result["is_resumed"], result["local_ranks"]) == (True, [0, 1, 0, 1])


def test_job_saves_and_goes_on_when_a_host_is_pre_empted(hosts, tmp_path):
    main, other = (elastic(host, TRAINEE, tmp_path, 4) for host in hosts)
    wait_until((tmp_path / "holding").exists)
    psutil.Process(other.pid).children()[0].terminate()
    report = "paceline: the launcher on birch was told to stop.\npaceline: starting again on 1 machine.\n"
    assert [finish(job) for job in (other, main)] == [(0, "", ""), (0, "", report)]
    assert assert_trained_as_one_process(tmp_path)["local_ranks"] == [0, 1]


def test_replacement_for_a_silent_host_is_let_in(tmp_path):
    with cluster(tmp_path, "ash", "birch", "cedar") as hosts:
        common = ["--num_machines", 2, "--main_process_ip", "ash", "--max_restarts", 1, "--timeout", 10]
        common += ["--no_python", "sh", "-c", "echo $RANK; [ $TORCHELASTIC_RESTART_COUNT = 1 ] || sleep 600"]
        main, first = (hosts[rank].launch("--machine_rank", rank, *common) for rank in (0, 1))
        assert first.stdout.readline() == "1\n"
        hosts[1].cut()
        time.sleep(2)
        assert finish(hosts[2].launch("--machine_rank", 1, *common)) == (0, "1\n", "")
        assert finish(main)[:2] == (0, "0\n0\n")


@pytest.mark.parametrize("processes", [2, 4])
def test_collectives_in_two_tiers(hosts, tmp_path, processes):
    text = """
        import math, torch, torch.distributed as dist
        from paceline import Accelerator

        rank, parts = Accelerator().process_index, range(1, dist.get_world_size() + 1)
        for dtype in (torch.bfloat16, torch.float64, torch.int16, torch.uint8):
            for op, expected in {"SUM": sum(parts), "PRODUCT": math.prod(parts), "MIN": 1, "MAX": len(parts)}.items():
                for length in (0, 1, 3, 300_001):
                    whole = torch.full((length, 2), rank + 1, dtype=dtype)
                    dist.all_reduce(whole[:, 1], getattr(dist.ReduceOp, op), async_op=True)
                    dist.barrier()
                    assert whole.eq(torch.tensor([rank + 1, expected])).all(), (dtype, op, length)
        dist.all_reduce(mean := torch.tensor(float(rank)), dist.ReduceOp.AVG)
        assert mean == (len(parts) - 1) / 2
        dist.all_reduce(torch.ones(10**6 if rank < len(parts) / 2 else 3))
    """
    for status, _, errors in map(finish, static(hosts, "-n", processes, write_script(tmp_path, text))):
        assert status == 1 and "all_reduce(sum) of torch.float32 (1000000,) at script.py:15\n" in errors
        assert "all_reduce(sum) of torch.float32 (3,) at script.py:15\n" in errors


def test_cut_link_ends_the_job_within_its_timeout_and_names_the_lost_host(hosts, tmp_path):
    jobs = static(hosts, "-n", 4, "--timeout", 12, TRAINEE, tmp_path, 4)
    wait_until((tmp_path / "holding").exists)
    hosts[1].cut()
    deadline = time.monotonic() + 12
    endings = [finish(job, deadline - time.monotonic()) for job in jobs]
    assert [(status, errors.splitlines()[-1]) for status, _, errors in endings] == [
        (1, "paceline: lost machine 1, birch: it has been silent for 6 s."),
        (1, "paceline: lost machine 0, ash (ash): it has been silent for 6 s."),
    ]


def test_every_machine_shows_a_crash_and_a_stall_on_another(hosts, tmp_path):
    text = """
        import time
        from paceline import Accelerator

        accelerator = Accelerator()
        if accelerator.process_index == 3:
            time.sleep(3)
            raise ValueError("boom")
        accelerator.wait_for_everyone()
    """
    for status, _, errors in map(finish, static(hosts, "-n", 4, "--stall_seconds", 1, write_script(tmp_path, text))):
        assert "processes 0, 1, 2 on ash, birch: waiting" in errors and "process 3 on birch: not waiting" in errors
        assert errors.count("Traceback") == 1 and "paceline: process 3 on birch failed:" in errors
        assert status == 1 and errors.endswith("ValueError: boom\n")


def test_different_calls_on_different_hosts_name_both_sites(hosts, tmp_path):
    text = """
        from paceline import Accelerator
        accelerator = Accelerator()
        if accelerator.process_index < 2: accelerator.gather(1)
        else: accelerator.reduce(1)
    """
    for status, _, errors in map(finish, static(hosts, "-n", 4, write_script(tmp_path, text))):
        assert status == 1 and "0, 1: gather at script.py:4\n  processes 2, 3: reduce at script.py:5\n" in errors


@pytest.mark.parametrize("flags", [["--machine_rank", 0], []])
def test_two_hosts_that_claim_rank_0_are_refused(hosts, flags):
    common = ["--num_machines", 2, "--main_process_ip", hosts[0].address, TRAINEE]
    for status, _, errors in map(
        finish, [hosts[0].launch(*flags, *common), hosts[1].launch("--machine_rank", 0, *common)]
    ):
        assert status == 2 and "Two launchers claim machine rank 0" in errors


def test_processes_with_no_launcher_join_again_while_process_0_is_still_in_the_old_group(hosts, tmp_path):
    text = """
        import time, torch.distributed as dist
        from paceline import Accelerator

        time.sleep(0.5 * Accelerator().is_main_process)
        dist.destroy_process_group()
        assert Accelerator().reduce(1) == 2
    """
    job = ["env", "WORLD_SIZE=2", "MASTER_ADDR=10.77.0.1", "MASTER_PORT=29500", "GLOO_SOCKET_IFNAME=cable"]
    script = write_script(tmp_path, text)
    first, second = (host.start(*job, f"RANK={rank}", sys.executable, script) for rank, host in enumerate(hosts))
    for status, _, errors in map(finish, [second, first]):
        assert status == 0, errors


def test_torchrun_starts_again_though_only_one_of_its_agents_counts_the_restart(hosts, tmp_path):
    text = """
        import os, sys, time
        from paceline import Accelerator

        is_again = os.path.exists(sys.argv[1])
        accelerator = Accelerator(timeout=30)
        counts = accelerator.gather([os.environ["TORCHELASTIC_RESTART_COUNT"]])
        if not is_again:
            time.sleep(600 * accelerator.is_main_process)
            os.mkdir(sys.argv[1])
            os._exit(1)
        print(*counts)
    """
    torchrun = ["env", "GLOO_SOCKET_IFNAME=cable", sys.executable, "-m", "torch.distributed.run", "--nnodes", 2]
    torchrun += ["--max-restarts", 1, "--rdzv-backend", "c10d", "--rdzv-endpoint", hosts[0].address, "--rdzv-conf"]
    script = [write_script(tmp_path, text), tmp_path / "failed"]
    jobs = [
        host.start(*torchrun, f"is_host={host is hosts[0]}", "--local-addr", host.address, *script) for host in hosts
    ]
    for status, output, errors in map(finish, jobs):
        assert status == 0 and output.endswith("0 1\n"), errors


def test_the_test_command(hosts):
    common = ["--num_machines", 2, "--main_process_ip", "ash", "-n", 4]
    for status, output, _ in map(finish, [host.start(*PACELINE, "test", *common) for host in hosts]):
        assert status == 0 and output.startswith("4 processes on 2 machines, on cpu over shm+gloo\n")
