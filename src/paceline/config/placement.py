"""Where this process stands in its job, as told by a launcher, SLURM or MPI."""

import os
import re
import zlib
from dataclasses import dataclass, replace
from itertools import chain, islice, repeat

from paceline.config.environment import read_number, read_variable
from paceline.config.errors import PacelineError
from paceline.config.kinds import whole_number

LOOPBACK = "127.0.0.1"
_JOB_PORTS = range(20_000, 29_000)  # below those that the kernel hands out, and below torch's 29500

# Rank, size, local rank, local size, and what names the job.
_MPI_VARIABLES = {
    "Open MPI": (
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_SIZE",
        "OMPI_COMM_WORLD_LOCAL_RANK",
        "OMPI_COMM_WORLD_LOCAL_SIZE",
        "PMIX_NAMESPACE",
    ),
    "MPICH": ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS", ""),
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
    if not read_variable("RANK") and (task := read_task()) and task.size == read_number("WORLD_SIZE", 1):
        return task  # batch scripts often export WORLD_SIZE themselves
    if missing := [name for name in ("RANK", "MASTER_ADDR", "MASTER_PORT") if not read_variable(name)]:
        raise PacelineError(
            f"WORLD_SIZE is {read_variable('WORLD_SIZE')}, but {', '.join(missing)} is not set. "
            "Start the script with `paceline launch`, or unset WORLD_SIZE to run one process."
        )
    placement = _read("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
    return replace(placement, restarts=read_number("TORCHELASTIC_RESTART_COUNT", 0))


def read_task() -> Placement | None:
    """This process's place among the several tasks of an `mpirun` or `srun`. MPI may itself run under SLURM."""
    for scheduler, (*numbers, job) in _MPI_VARIABLES.items():
        if all(map(read_variable, numbers)):
            task = replace(_read(*numbers), scheduler=scheduler, job=read_variable(job) or "")
            return task if task.size > 1 else None
    # A batch script has SLURM_NTASKS but is one process, and so is the shell of `srun --pty`.
    if read_number("SLURM_STEP_NUM_TASKS", 1) < 2 or (read_variable("SLURM_PTY_PORT") and _has_terminal()):
        return None
    return replace(
        _read("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURM_STEP_NUM_TASKS"),
        local_size=_tasks_on_node(read_variable("SLURM_STEP_TASKS_PER_NODE") or "", read_number("SLURM_NODEID", 0)),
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
        return re.sub(r"\[(\d+)[^]]*]", r"\1", nodes).split(",")[0]  # gpu[07-09,12],cpu1 begins with gpu07
    found = re.search(r"tcp://([\d.]+)", read_variable("OMPI_MCA_orte_hnp_uri") or "")  # where mpirun runs
    return found[1] if found else None


def main_port(task: Placement) -> int | None:
    """A port that all tasks work out alike, and that another job is unlikely to."""
    if given := read_variable("MASTER_PORT"):
        return int(whole_number(1, 65535).read(given, "MASTER_PORT"))
    return _JOB_PORTS[zlib.crc32(task.job.encode()) % len(_JOB_PORTS)] if task.job else None


def _read(rank: str, size: str, local_rank: str, local_size: str) -> Placement:
    own, total = read_number(rank, 0), read_number(size, 1)
    if own >= total:
        raise PacelineError(f"{rank} is {own} and {size} is {total}. {rank} must be the smaller.")
    return Placement(own, total, read_number(local_rank, own), read_number(local_size, total))


def _has_terminal() -> bool:
    """The tasks of an `srun` from that shell inherit its variables, but not its terminal."""
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY))
    except OSError:
        return False
    return True


def _tasks_on_node(counts: str, node: int) -> int:
    """`counts` is in SLURM's form: 2(x3),1 for three nodes with two tasks and one with one."""
    runs = (repeat(int(count), int(times or 1)) for count, times in re.findall(r"(\d+)(?:\(x(\d+)\))?", counts))
    for count in islice(chain.from_iterable(runs), node, None):
        return count
    raise PacelineError(f"SLURM_STEP_TASKS_PER_NODE is {counts!r}, which has no entry for node {node}.")
