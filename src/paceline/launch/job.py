"""From flags, variables, a config file and the scheduler to one description of a job."""

from dataclasses import dataclass
from pathlib import Path

from paceline.config import environment, files, placement, settings, spellings
from paceline.config.errors import PacelineError
from paceline.config.kinds import SWITCH
from paceline.config.parallelism import fit_degrees
from paceline.config.placement import Placement
from paceline.config.settings import Config, Given, Launch, Layer
from paceline.config.system import require_posix
from paceline.launch import sizing
from paceline.launch.program import Program
from paceline.launch.prologue import Prologue, find_prologue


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
    if environment.read_variable(sizing.VISIBLE_GPUS):  # a variable beats the file, whatever its name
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
    variables = {} if options.gpu_ids == "all" else {sizing.VISIBLE_GPUS: options.gpu_ids}
    with environment.patched(variables):
        sizing.check_gpus(options, config)
        options = sizing.with_machines(options, config, program)
        options = sizing.with_processes(options, config, task, processes_without_gpus)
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
