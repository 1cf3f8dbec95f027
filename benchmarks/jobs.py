"""Running a benchmark's worker as a job, on one host or on two."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

HERE = Path(__file__).parent


def torchrun(options):
    return [options.peer, "-m", "torch.distributed.run", "--master-addr", "127.0.0.1", "--nproc-per-node"]


def dropin_launcher(options):
    return [Path(options.dropin).with_name("accelerate"), "launch", "--cpu", "--num_processes"]


def run_job(launcher, script, *arguments, processes, python=None):
    """`python` is for a launcher that starts any program."""
    threads = max(len(os.sched_getaffinity(0)) // processes, 1)
    return _result_of([[*launcher, str(processes), *filter(None, [python])]], script, arguments, threads, "lo")


def run_on_two_hosts(python, is_paceline, script, *arguments):
    """One process on each, with a core of its own. The hosts are network namespaces, so this needs root."""
    sys.path.append(str(HERE.parent / "tests"))
    from hosts import cluster

    with tempfile.TemporaryDirectory() as folder, cluster(Path(folder), "ash", "birch") as hosts:
        launcher = (
            "paceline launch --cpu -n 2 --num_machines 2 --main_process_ip {} --machine_rank {}"
            if is_paceline
            else "torch.distributed.run --nnodes 2 --master-addr {} --node-rank {}"
        )
        commands = [
            [*host.prefix, "taskset", "-c", str(core), python, "-m", *launcher.format(hosts[0].address, rank).split()]
            for rank, (host, core) in enumerate(zip(hosts, sorted(os.sched_getaffinity(0)), strict=False))
        ]
        return _result_of(commands, script, arguments, 1, "cable")


def _result_of(launchers, script, arguments, threads, interface):
    variables = os.environ | {"OMP_NUM_THREADS": str(threads), "GLOO_SOCKET_IFNAME": interface}
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w+") as log:
        result = Path(folder, "result.json")
        commands = [[*launcher, HERE / script, *arguments, result] for launcher in launchers]
        for job in [subprocess.Popen(command, env=variables, stdout=log, stderr=log) for command in commands]:
            job.wait()
        if not result.exists():  # a job that wrote its result and then aborted at exit still counts
            sys.exit(f"{script} {' '.join(arguments)} failed:\n{Path(log.name).read_text()}")
        return json.loads(result.read_text())


def spread(ratios):
    span = f" ({min(ratios):.2f} to {max(ratios):.2f})" if len(ratios) > 1 else ""
    return f"{median(ratios):.2f}x{span}"
