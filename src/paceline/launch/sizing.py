"""Filling the gaps in a job's options from this machine: its GPUs, its cores and its place among the others."""

import os
import socket
import subprocess
import sys
import zlib
from dataclasses import replace
from functools import cache
from pathlib import Path

from paceline.config import environment
from paceline.config.errors import PacelineError
from paceline.config.placement import Placement
from paceline.config.settings import Config, Launch
from paceline.launch.program import Program
from paceline.runtime.cores import own_cpus, usable_core_count

VISIBLE_GPUS = "CUDA_VISIBLE_DEVICES"  # which ROCm reads too
_MOST_PROCESSES = 1024
_DEFAULT_PORT = 29500


def check_gpus(options: Launch, config: Config) -> None:
    if options.multi_gpu and not _gpu_count():
        raise PacelineError(f"{options.sources['multi_gpu']} asks for GPUs, but none can be seen. Pass --cpu instead.")
    if options.gpu_ids != "all" and not config.cpu and _gpu_count() != len(options.gpu_ids.split(",")):
        raise PacelineError(
            f"{options.sources['gpu_ids']} is {options.gpu_ids}, but {_gpu_count()} of these GPUs can be seen."
        )


def with_machines(options: Launch, config: Config, program: Program) -> Launch:
    fewest, most = options.num_machines
    if options.rdzv_backend == "c10d" or fewest < most:
        options = replace(options, machine_rank=None)
    if (options.machine_rank or 0) >= most:
        raise PacelineError(
            f"{options.sources['machine_rank']} is {options.machine_rank}, but num_machines is {most}. "
            "Machines are numbered from 0."
        )
    if most == 1:
        return options
    if options.main_process_ip is None:
        raise PacelineError("A job on several machines needs --main_process_ip, the address of machine 0.")
    if options.main_process_port == 0:
        raise PacelineError(f"{options.sources['main_process_port']} is 0, but several machines need a fixed port.")
    return replace(
        options,
        main_process_port=options.main_process_port or _DEFAULT_PORT,
        rdzv_id=options.rdzv_id or _name_of(program, is_open=fewest < most or options.rdzv_backend == "c10d"),
        join_timeout=options.join_timeout or config.timeout,
    )


def _name_of(program: Program, is_open: bool) -> str:
    """Where any machine may come, another run of the same script must not be taken for one of them."""
    arguments = f"-{zlib.crc32(repr(program.command[1:]).encode()):08x}" if is_open else ""
    return Path(program.name).name + arguments


def with_processes(options: Launch, config: Config, task: Placement | None, without_gpus: int) -> Launch:
    machines, total, here = options.num_machines[1], options.num_processes, options.processes_per_machine
    tasks_here = task.local_size if task else 1
    if total is not None and (total % machines or here not in (None, total // machines)):
        each = "an equal number" if here is None else here
        raise PacelineError(
            f"{options.sources['num_processes']} is {total}, which counts all machines. "
            f"{machines} machines with {each} each cannot make that."
        )
    here = here or (total and total // machines)
    if not here:
        here = 1 if tasks_here > 1 else (0 if config.cpu else _gpu_count()) or (without_gpus if machines == 1 else 1)
    if here > _MOST_PROCESSES:
        raise PacelineError(f"{here} processes are more than the {_MOST_PROCESSES} that one machine may run.")
    # Tasks that a scheduler has bound to cores share them with fewer others, or with none.
    sharers = max(tasks_here * len(own_cpus()) // (os.cpu_count() or 1), 1)
    threads = options.num_cpu_threads_per_process or max(usable_core_count() // (here * sharers), 1)
    return replace(options, processes_per_machine=here, num_cpu_threads_per_process=threads)


def _gpu_count() -> int:
    return _count_devices(environment.read_variable(VISIBLE_GPUS))


@cache
def _count_devices(visible: str | None) -> int:
    """Counted in a process of its own: that takes torch, and starts a driver that a fork would break."""
    probe = "from paceline.runtime.devices import accelerator_count; print(accelerator_count(), flush=True)"
    command = [sys.executable, "-P", "-c", f"import gc, os; gc.disable(); {probe}; os._exit(0)"]
    result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    if result.returncode:
        raise PacelineError(f"Could not count the GPUs of {socket.gethostname()}:\n{result.stderr.strip()}")
    return int(result.stdout.split()[-1])
