"""From flags, variables, a config file and the scheduler to one description of a job."""

import os
import socket
import subprocess
import sys
import zlib
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from paceline.config import environment, files, placement, settings, spellings
from paceline.config.errors import PacelineError
from paceline.config.kinds import SWITCH
from paceline.config.parallelism import fit_degrees
from paceline.config.placement import Placement
from paceline.config.settings import Config, Given, Launch, Layer
from paceline.config.system import require_posix
from paceline.launch.program import Program
from paceline.launch.prologue import Prologue, find_prologue
from paceline.runtime.cores import own_cpus, usable_core_count

_MOST_PROCESSES = 1024
_DEFAULT_PORT = 29500
_VISIBLE = "CUDA_VISIBLE_DEVICES"  # which ROCm reads too


@dataclass(frozen=True)
class Choices:
    """Every setting's value, before the machine has been looked at."""

    options: Launch
    config: Config
    file: Path | None
    handed_down: dict[str, str]
    task: Placement | None
    """This launcher's place, if a scheduler started several."""


@dataclass(frozen=True)
class Job:
    """`options` has no gaps left that this machine can fill."""

    program: Program
    prologue: Prologue
    options: Launch
    config: Config
    file: Path | None
    variables: dict[str, str]
    task: Placement | None

    @property
    def is_one_machine(self) -> bool:
        return self.options.num_machines == (1, 1)

    @property
    def is_file_implicit(self) -> bool:
        return self.file in (files.own_path(), files.accelerates_path())


def choose(flags: Layer, config_file: str | None = None) -> Choices:
    """Default < file < scheduler < environment < flags."""
    flags, variables = _one_device(spellings.from_flags(flags)), _one_device(settings.from_environment())
    path = files.named_path(config_file) or _default_file(flags)
    file = _one_device(spellings.from_file(files.read(path))) if path else {}
    spellings.refuse_what_is_lacking(file, flags)
    file, flags = spellings.with_layouts(spellings.with_deepspeed(file, flags), flags)
    if environment.read_variable(_VISIBLE):  # a variable beats the file, whatever its name
        file = {name: given for name, given in file.items() if name != "gpu_ids"}
    if threads := environment.read_variable("OMP_NUM_THREADS"):
        given = Given(threads.partition(",")[0], "The environment variable OMP_NUM_THREADS")
        variables = {"num_cpu_threads_per_process": given, **variables}
    asked = settings.decide(Launch, variables, flags)
    task = None if "num_machines" in asked.sources and asked.num_machines == (1, 1) else placement.read_task()
    if task:  # a file describes some other set of machines
        file = {name: given for name, given in file.items() if name != "num_processes"}
    layers = [file, _from_scheduler(task) if task else {}, variables, flags]
    counts = {"num_processes", "processes_per_machine"}
    last = max((position for position, layer in enumerate(layers) if counts & layer.keys()), default=0)
    layers[:last] = [{name: layer[name] for name in layer.keys() - counts} for layer in layers[:last]]
    config = settings.decide(Config, *layers)
    handed_down = environment.hand_down(_for_workers(file), _for_workers(flags)) | spellings.for_libraries(
        config, *layers
    )
    return Choices(settings.decide(Launch, *layers), config, path, handed_down, task)


def plan(program: Program, choices: Choices, processes_without_gpus: int = 1) -> Job:
    require_posix("The launcher")
    program.check()
    options, config, task = choices.options, choices.config, choices.task
    variables = {} if options.gpu_ids == "all" else {_VISIBLE: options.gpu_ids}
    with environment.patched(variables):
        _check_gpus(options, config)
        options = _with_machines(options, config, program)
        options = _with_processes(options, config, task, processes_without_gpus)
    variables |= choices.handed_down
    if options.num_processes and options.num_machines[0] == options.num_machines[1]:  # before anything is imported
        fit_degrees(options.num_processes, options.processes_per_machine or 1, config)
    if "OMP_NUM_THREADS" not in options.sources.get("num_cpu_threads_per_process", ""):
        variables["OMP_NUM_THREADS"] = str(options.num_cpu_threads_per_process)
    prologue = find_prologue(program) if options.fork else Prologue([], "fork is off")
    return Job(program, prologue, options, config, choices.file, variables, task)


def _for_workers(layer: Layer) -> Layer:
    config = settings.decide(Config, layer)
    return {name: Given(getattr(config, name), source) for name, source in config.sources.items()}


def _default_file(flags: Layer) -> Path | None:
    asks_for_cpu = "cpu" in flags and SWITCH.read(*flags["cpu"])
    paths = [files.own_path(), *([] if asks_for_cpu else [files.accelerates_path()])]
    return next(filter(Path.is_file, paths), None)


def _one_device(layer: Layer) -> Layer:
    """`cpu` turns off the `multi_gpu` of an earlier layer, and the other way round."""
    chosen = [name for name in ("cpu", "multi_gpu") if name in layer and SWITCH.read(*layer[name])]
    if len(chosen) == 2:
        raise PacelineError(f"{layer['cpu'].source} asks for the CPU. {layer['multi_gpu'].source} asks for GPUs.")
    off = {name: Given(False, layer[on].source) for on in chosen for name in ("cpu", "multi_gpu")}
    return off | dict(layer)


def _from_scheduler(task: Placement) -> Layer:
    values = {
        "num_machines": task.size,
        "machine_rank": task.rank,
        "rdzv_backend": "static",
        "rdzv_id": task.job or None,
        "main_process_ip": placement.main_address(task),
        "main_process_port": placement.main_port(task),
    }
    return {name: Given(value, str(task.scheduler)) for name, value in values.items() if value is not None}


def _check_gpus(options: Launch, config: Config) -> None:
    if options.multi_gpu and not _gpu_count():
        raise PacelineError(f"{options.sources['multi_gpu']} asks for GPUs, but none can be seen. Pass --cpu instead.")
    if options.gpu_ids != "all" and not config.cpu and _gpu_count() != len(options.gpu_ids.split(",")):
        raise PacelineError(
            f"{options.sources['gpu_ids']} is {options.gpu_ids}, but {_gpu_count()} of these GPUs can be seen."
        )


def _with_machines(options: Launch, config: Config, program: Program) -> Launch:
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


def _with_processes(options: Launch, config: Config, task: Placement | None, without_gpus: int) -> Launch:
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
    return _count_devices(environment.read_variable(_VISIBLE))


@cache
def _count_devices(visible: str | None) -> int:
    """Counted in a process of its own: that takes torch, and starts a driver that a fork would break."""
    probe = "from paceline.runtime.devices import accelerator_count; print(accelerator_count(), flush=True)"
    command = [sys.executable, "-P", "-c", f"import gc, os; gc.disable(); {probe}; os._exit(0)"]
    result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    if result.returncode:
        raise PacelineError(f"Could not count the GPUs of {socket.gethostname()}:\n{result.stderr.strip()}")
    return int(result.stdout.split()[-1])
