"""Where this process stands in its job, as told by a launcher, SLURM or MPI."""

import os
import re
import sys
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, count, islice, repeat, takewhile

import psutil

from paceline.config.environment import read_number, read_variable
from paceline.config.errors import PacelineError
from paceline.config.kinds import whole_number

LOOPBACK = "127.0.0.1"
_JOB_PORTS = range(20_000, 29_000)  # below those that the kernel hands out, and below torch's 29500
_STEP_STRIDE = 3_437  # gives a job's steps different ports, far from those of the next jobs

# Rank, size, local rank, local size, and what names the job.
_MPI_VARIABLES = {
    "Open MPI": (
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_SIZE",
        "OMPI_COMM_WORLD_LOCAL_RANK",
        "OMPI_COMM_WORLD_LOCAL_SIZE",
        "PMIX_NAMESPACE",
    ),
    "MPICH": ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS", "I_MPI_HYDRA_UUID"),  # only Intel's sets it
}


@dataclass(frozen=True)
class Placement:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    restarts: int = 0
    scheduler: str | None = None
    """What started this process, if no launcher did. The processes must then find each other themselves."""
    job: str = ""

    @property
    def is_one_machine(self) -> bool:
        return self.local_size == self.size


def read_placement() -> Placement:
    """A launcher's variables come first, since it may run under a scheduler. With none, the process is alone."""
    if read_variable("WORLD_SIZE") is None:
        return read_task() or Placement()
    if read_number("WORLD_SIZE", 1) == 1:
        return Placement()
    task = None if read_variable("RANK") and read_variable("LOCAL_WORLD_SIZE") else read_task()
    if task and not read_variable("RANK") and task.size == read_number("WORLD_SIZE", 1):
        return task  # batch scripts often export WORLD_SIZE themselves
    if missing := [name for name in ("RANK", "MASTER_ADDR", "MASTER_PORT") if not read_variable(name)]:
        raise PacelineError(
            f"WORLD_SIZE is {read_variable('WORLD_SIZE')}, but {', '.join(missing)} is not set. "
            "Start the script with `paceline launch`, or unset WORLD_SIZE to run one process."
        )
    placement = _read("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
    if task and (task.rank, task.size) == (placement.rank, placement.size):  # copied by hand, but not all of them
        placement = replace(
            placement, local_rank=read_number("LOCAL_RANK", task.local_rank), local_size=task.local_size
        )
    return replace(placement, restarts=read_number("TORCHELASTIC_RESTART_COUNT", 0))


def read_task() -> Placement | None:
    """This process's place among the several tasks of an `mpirun` or `srun`. MPI may itself run under SLURM."""
    for scheduler, (*numbers, job) in _MPI_VARIABLES.items():
        if all(map(read_variable, numbers)):
            task = replace(_read(*numbers), scheduler=scheduler, job=read_variable(job) or "")
            return task if task.size > 1 else None
    if read_number("SLURM_STEP_NUM_TASKS", 1) < 2 or _is_in_batch_script() or _is_interactive():
        return None
    return replace(
        _read("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURM_STEP_NUM_TASKS"),
        local_size=_tasks_on_node(),
        scheduler="SLURM",
        job=".".join(read_variable(f"SLURM_{name}") or "0" for name in ("JOB_ID", "STEP_ID", "RESTART_COUNT")),
    )


def main_address(task: Placement) -> str | None:
    """The host of task 0, if the scheduler says."""
    if task.is_one_machine:
        return LOOPBACK
    if given := read_variable("MASTER_ADDR"):
        return given
    if nodes := read_variable("SLURM_STEP_NODELIST" if task.scheduler == "SLURM" else "SLURM_JOB_NODELIST"):
        return _first_node(nodes)
    # Where mpirun runs, as Open MPI 4 and 5 tell it.
    found = re.search(r"tcp://([\d.]+)", read_variable("OMPI_MCA_orte_hnp_uri") or "")
    found = found or re.fullmatch(r"prterun-(.+)-\d+@\d+", task.job)
    return found[1] if found else None


def main_port(task: Placement) -> int | None:
    """A port that all tasks work out alike, and that another job is unlikely to."""
    if given := read_variable("MASTER_PORT"):
        return int(whole_number(1, 65535).read(given, "MASTER_PORT"))
    number = zlib.crc32(task.job.encode())
    if step := re.fullmatch(r"(\d+)\.(\d+)\.\d+", task.job):  # hashes of an array's thousand ids would clash
        number = int(step[1]) + int(step[2]) * _STEP_STRIDE
    return _JOB_PORTS[number % len(_JOB_PORTS)] if task.job else None


def _read(rank: str, size: str, local_rank: str, local_size: str) -> Placement:
    own, total = read_number(rank, 0), read_number(size, 1)
    if own >= total:
        raise PacelineError(f"{rank} is {own} and {size} is {total}. {rank} must be the smaller.")
    return Placement(own, total, read_number(local_rank, own), read_number(local_size, total))


def _slurm_task() -> psutil.Process:
    """The process that SLURM started: this one, or one that it came from."""
    return psutil.Process(read_number("SLURM_TASK_PID", os.getpid()))


def _is_in_batch_script() -> bool:
    """One that was submitted from a step has all of that step's variables, so only its parent's name can tell."""
    with suppress(psutil.Error):
        title = " ".join(psutil.Process(_slurm_task().ppid()).cmdline())
        return bool(re.match(r"slurmstepd: \[\S+\.batch", title))
    return False


def _is_interactive() -> bool:
    """Whether it was started from the shell of `srun --pty`, whose other tasks have ended for lack of input."""
    if not read_variable("SLURM_PTY_PORT"):
        return False
    if read_number("SLURM_TASK_PID", 0) == os.getpid():  # with no shell, the others run the same script
        return hasattr(sys, "ps1")
    # The tasks of an `srun` from that shell inherit its variables, but not its terminal.
    with suppress(OSError):
        os.close(os.open("/dev/tty", os.O_RDONLY))
        return True
    with suppress(psutil.Error):
        return _slurm_task().terminal() is not None  # a notebook's kernel has none of its own
    return False


def _tasks_on_node() -> int:
    if ranks := read_variable("SLURM_GTIDS"):  # in a heterogeneous job, the counts are not in SLURM_NODEID's order
        return len(ranks.split(","))
    # Some sites unset that. The counts read 2(x3),1 for three nodes with two tasks and one with one.
    counts, node = read_variable("SLURM_STEP_TASKS_PER_NODE") or "", read_number("SLURM_NODEID", 0)
    runs = (repeat(int(tasks), int(times or 1)) for tasks, times in re.findall(r"(\d+)(?:\(x(\d+)\))?", counts))
    for tasks in islice(chain.from_iterable(runs), node, None):
        return tasks
    raise PacelineError(f"SLURM_STEP_TASKS_PER_NODE is {counts!r}, which has no entry for node {node}.")


def _first_node(nodes: str) -> str:
    """The list is sorted, but a heterogeneous job's ranks begin in the first of its groups that takes part."""
    hosts = list(_hosts(nodes))
    groups = (
        read_variable(f"SLURM_JOB_NODELIST_HET_GROUP_{n}") or read_variable(f"SLURM_JOB_NODELIST_PACK_GROUP_{n}") or ""
        for n in count()
    )
    return next((host for group in takewhile(bool, groups) for host in _hosts(group) if host in hosts), hosts[0])


def _hosts(nodes: str) -> Iterator[str]:
    """gpu[07-08,12],cpu1 stands for gpu07, gpu08, gpu12 and cpu1."""
    for name in re.findall(r"(?:[^,\[]|\[.*?])+", nodes):
        if not (found := re.fullmatch(r"(.*?)\[(.*?)](.*)", name)):
            yield name
            continue
        for first, last in re.findall(r"(\d+)(?:-(\d+))?", found[2]):
            for number in range(int(first), int(last or first) + 1):
                yield from _hosts(f"{found[1]}{number:0{len(first)}}{found[3]}")
