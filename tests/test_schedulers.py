"""Real Open MPI and SLURM, in namespaces of their own, and the variables of set-ups that those cannot show."""

import os
import shlex
import shutil
import subprocess
import sys
from datetime import timedelta

import pytest
import trainee
from hosts import cluster
from support import PACELINE, finish, wait_until, write_script
from trainee import assert_trained_as_one_process

from paceline import PacelineError
from paceline.config import environment, placement
from paceline.runtime import store

pytestmark = pytest.mark.integration
PYTHON = [sys.executable]
LAUNCH = [*PACELINE, "launch"]
# machines, tasks, what a task runs, the local ranks that come of it
LAYOUTS = {
    "a task a process": (1, 2, PYTHON, [0, 1]),
    "a task a machine": (1, 1, [*LAUNCH, "-n", 2], [0, 1]),
    "a launcher a process": (1, 2, LAUNCH, [0, 1]),
    "two launchers of two processes": (1, 2, [*LAUNCH, "-n", 4], [0, 1, 2, 3]),
    "two machines, a task a process": (2, 4, PYTHON, [0, 0, 1, 1]),
    "two machines, a task a machine": (2, 2, [*LAUNCH, "-n", 4], [0, 1, 0, 1]),
}
SLURM_CONF = """
ClusterName=test
SlurmctldHost=gpu01(10.77.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd-%n.log
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
MailProg=/bin/true
NodeName=gpu[01-02] NodeAddr=10.77.0.[1-2] CPUs=4
PartitionName=all Nodes=ALL Default=YES
"""


def needs(program):
    if not shutil.which(program):
        pytest.skip(f"needs {program}")


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    with cluster(tmp_path_factory.mktemp("hosts"), "gpu01", "gpu02") as machines:
        yield machines


@pytest.fixture(scope="module")
def slurm(hosts, tmp_path_factory):
    """Starts a SLURM command."""
    needs("slurmctld")
    folder = tmp_path_factory.mktemp("slurm")
    (folder / "slurm.conf").write_text(SLURM_CONF.format(folder=folder))
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # none is used, but slurmd would search for one
    (folder / "key").write_bytes(b"a key for one test's own cluster")
    configured = ["env", f"SLURM_CONF={folder / 'slurm.conf'}"]
    paths = {"socket": "munge.socket", "key-file": "key", "pid-file": "munge.pid", "seed-file": "seed"}
    hosts[0].start("munged", "--foreground", "--force", *(f"--{flag}={folder / name}" for flag, name in paths.items()))
    wait_until((folder / "munge.socket").exists)
    for host, daemon in ((hosts[0], "slurmctld"), (hosts[0], "slurmd"), (hosts[1], "slurmd")):
        host.start(*configured, daemon, "-D", stderr=subprocess.DEVNULL)
    wait_until(lambda: finish(hosts[0].start(*configured, "sinfo", "-h", "-o", "%D %t"))[1] == "2 idle\n")
    return lambda *command: hosts[0].start(*configured, *command)


@pytest.fixture
def mpirun(hosts, tmp_path):
    needs("mpirun.openmpi")
    shell = write_script(tmp_path, f'#!/bin/sh\nshift\nexec {shlex.join(hosts[1].prefix)} sh -c "$*"\n', "rsh")
    shell.chmod(0o700)
    options = ["--allow-run-as-root", "--bind-to", "none", "--map-by", "node", "--mca", "plm_rsh_agent", shell]
    return lambda machines, *command: hosts[0].start(
        "mpirun.openmpi", *options, "--host", ",".join(f"{host.name}:2" for host in hosts[:machines]), *command
    )


def assert_one_job(job, folder, machines, local_ranks):
    status, _, errors = finish(job)
    assert status == 0, errors
    result = assert_trained_as_one_process(folder)
    assert (result["transport"], result["local_ranks"]) == ("shm+gloo" if machines > 1 else "shm", local_ranks)
    assert max(result["threads"]) <= max(trainee.torch.get_num_threads() // 2, 1)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("scheduler", ["slurm", "mpirun"])
@pytest.mark.sampled
def test_tasks_form_one_job(request, tmp_path, scheduler, layout):
    machines, tasks, starter, local_ranks = LAYOUTS[layout]
    where = ["srun", "-N", machines, "-m", "cyclic"] if scheduler == "slurm" else [machines]
    job = request.getfixturevalue(scheduler)(*where, "-n", tasks, *starter, trainee.__file__, tmp_path)
    assert_one_job(job, tmp_path, machines, local_ranks)


@pytest.fixture
def report(tmp_path):
    """A command that adds the size of its job to the file `sizes`."""
    text = (
        "import sys; from paceline.config.placement import *; print(read_placement().size, file=open(sys.argv[1], 'a'))"
    )
    return shlex.join([*PYTHON, str(write_script(tmp_path, text)), str(tmp_path / "sizes")])


def test_batch_script_is_one_process_even_with_the_variables_of_the_step_that_submitted_it(slurm, tmp_path, report):
    batch = f"{report}; srun {report}; exec {report}"
    inherited = [f"{name}={value}" for name, value in STEP.items() if name.startswith("SLURM_STEP")]
    assert finish(slurm("env", *inherited, "sbatch", "-n", 2, "-o", os.devnull, "--wrap", batch))[0] == 0
    wait_until(lambda: not finish(slurm("squeue", "-h"))[1])  # `sbatch --wait` asks only every few seconds
    assert (tmp_path / "sizes").read_text().split() == ["1", "2", "2", "1"]


def test_interactive_shell_is_one_process_and_an_srun_from_it_one_job(slurm, tmp_path, report):
    shell = f"{report}; setsid --wait {report}; srun --overlap -n 2 {report}; srun --overlap --pty -n 2 {report}"
    on_terminal = [*PYTHON, "-c", "import pty, sys; pty.spawn(sys.argv[1:])"]
    finish(slurm(*on_terminal, "srun", "-n", 2, "--pty", "sh", "-c", f'[ "$SLURM_PROCID" = 1 ] || {{ {shell}; }}'))
    assert (tmp_path / "sizes").read_text().split() == ["1", "1", "2", "2", "2", "2"]


def test_a_crash_is_reported_once_for_all_tasks(mpirun, tmp_path):
    script = write_script(tmp_path, "import os, time; assert os.environ['RANK'] != '1', 'boom'; time.sleep(600)")
    status, _, errors = finish(mpirun(2, "-n", 2, *LAUNCH, script))
    assert status == 1 and errors.count("AssertionError: boom") == 1 and "process 1 on gpu02 failed" in errors


STEP = {"SLURM_STEP_NUM_TASKS": "7", "SLURM_PROCID": "6", "SLURM_LOCALID": "0", "SLURM_NODEID": "3"}
STEP |= {"SLURM_STEP_TASKS_PER_NODE": "2(x3),1", "SLURM_STEP_NODELIST": "a", "SLURM_JOB_ID": "5"}
MPICH = {"PMI_RANK": "1", "PMI_SIZE": "4", "MPI_LOCALRANKID": "1", "MPI_LOCALNRANKS": "2"}
# Recorded from SLURM 22.05: task 1 of a job whose first group has two tasks on gpu03, and whose second has two nodes.
MIXED = {"SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "1", "SLURM_LOCALID": "1", "SLURM_NODEID": "0"}
MIXED |= {"SLURM_STEP_TASKS_PER_NODE": "1(x2),2", "SLURM_STEP_NODELIST": "gpu[01-03]", "SLURM_GTIDS": "0,1"}
GROUPS = {"SLURM_JOB_NODELIST_HET_GROUP_0": "gpu03", "SLURM_JOB_NODELIST_HET_GROUP_1": "gpu[01-02]"}
# From Open MPI 5.0, on the second of two hosts.
OPEN_MPI = {"OMPI_COMM_WORLD_RANK": "1", "OMPI_COMM_WORLD_SIZE": "2", "PMIX_NAMESPACE": "prterun-gpu-01-815@1"}
OPEN_MPI |= {"OMPI_COMM_WORLD_LOCAL_RANK": "0", "OMPI_COMM_WORLD_LOCAL_SIZE": "1"}
BY_HAND = {"RANK": "6", "WORLD_SIZE": "7", "MASTER_ADDR": "a", "MASTER_PORT": "1"}


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        (STEP, (6, 7, 0, 1)),
        (STEP | {"SLURM_NODEID": "2"}, (6, 7, 0, 2)),
        (STEP | {"WORLD_SIZE": "7"}, (6, 7, 0, 1)),
        (STEP | {"WORLD_SIZE": "1"}, (0, 1, 0, 1)),
        (STEP | MPICH, (1, 4, 1, 2)),
        (MIXED | GROUPS, (1, 4, 1, 2)),
        (STEP | BY_HAND, (6, 7, 0, 1)),
        (STEP | BY_HAND | {"LOCAL_RANK": "0"}, (6, 7, 0, 1)),
        (STEP | BY_HAND | {"RANK": "1", "WORLD_SIZE": "2"}, (1, 2, 1, 2)),
        (STEP | environment.for_job(3, 3, "a", 1) | environment.for_process(2, 2), (2, 3, 2, 3)),
    ],
)
def test_placement(variables, expected):
    with environment.patched(variables):
        place = placement.read_placement()
    assert (place.rank, place.size, place.local_rank, place.local_size) == expected


@pytest.mark.parametrize(
    ("nodes", "first"),
    [("a,b", "a"), ("gpu[07-09,12],cpu1", "gpu07"), ("r[1-2]n[003,5]-ib", "r1n003-ib"), ("x.y,n[1-2]", "x.y")],
)
def test_first_node(nodes, first):
    with environment.patched(STEP | {"SLURM_STEP_NODELIST": nodes}):
        assert placement.main_address(placement.read_placement()) == first


@pytest.mark.parametrize(
    ("variables", "host"),
    [
        (MIXED | GROUPS, "gpu03"),
        (MIXED | {name.replace("HET", "PACK"): nodes for name, nodes in GROUPS.items()}, "gpu03"),  # of `srun A : B`
        (MIXED | GROUPS | {"SLURM_STEP_NODELIST": "gpu[01-02]"}, "gpu01"),  # of `srun --het-group 1`
        (OPEN_MPI, "gpu-01"),
    ],
)
def test_host_of_task_0(variables, host):
    with environment.patched(variables):
        assert placement.main_address(placement.read_placement()) == host


def port_of(variables):
    with environment.patched(variables):
        return placement.main_port(placement.read_placement())


def test_an_arrays_jobs_and_a_jobs_steps_all_have_ports_of_their_own():
    jobs = [{"SLURM_JOB_ID": str(4_100_000 + job), "SLURM_STEP_ID": step} for job in range(1000) for step in "012"]
    steps = [{"SLURM_STEP_ID": str(step)} for step in range(1000)]
    for together in (jobs, steps):
        assert len({port_of(STEP | each) for each in together}) == len(together)


def test_intel_mpi_names_its_job():
    assert port_of(MPICH | {"I_MPI_HYDRA_UUID": "08000000-07aa-61cd-9064-0600f46da220"}) in range(20_000, 29_000)


@pytest.mark.parametrize(("tasks_here", "name"), [("2", "MASTER_ADDR"), ("4", "MASTER_PORT")])
def test_what_a_scheduler_does_not_say_is_asked_for(tasks_here, name):
    with (
        environment.patched(MPICH | {"MPI_LOCALNRANKS": tasks_here}),
        pytest.raises(PacelineError, match=f"Set {name}"),
    ):
        store.connect(placement.read_placement(), timedelta(seconds=1))
