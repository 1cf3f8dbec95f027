"""Every setting, and the one function that decides its value."""

from collections.abc import Mapping
from dataclasses import Field, dataclass, field, fields
from typing import Any, NamedTuple, TypeVar

from paceline.config import environment
from paceline.config.conventions import Conventions
from paceline.config.kinds import (
    BACKEND,
    COUNT,
    DEVICES,
    HOST,
    INDEX,
    LIMIT,
    LOCATION,
    NAME,
    NAMES,
    PATH,
    PAUSE,
    PORT,
    SECONDS,
    SHARDS,
    SPAN,
    SWITCH,
    Kind,
    one_of,
    whole_number,
)


class Given(NamedTuple):
    """A value as it was written, and where: "The flag --cpu"."""

    value: Any
    source: str


Layer = Mapping[str, Given]


def _setting(default: Any, kind: Kind, summary: str) -> Any:
    return field(default=default, metadata={"kind": kind, "summary": summary})


@dataclass(frozen=True)
class _Settings:
    sources: Mapping[str, str] = field(default_factory=dict, compare=False, kw_only=True)
    """Where each value that is not a default came from."""


@dataclass(frozen=True)
class Config(_Settings):
    """The settings of one `Accelerator`. Flags, variables and the keys of a file are generated from the fields."""

    mixed_precision: str = _setting("no", one_of("no", "bf16", "fp16", "fp8"), "the precision of the forward pass")
    gradient_accumulation_steps: int = _setting(1, COUNT, "micro-batches in each optimizer step")
    split_batches: bool = _setting(True, SWITCH, "treat a loader's batch as the global batch")
    dispatch_batches: bool = _setting(False, SWITCH, "read data on the main process alone, and deal it out")
    cpu: bool = _setting(False, SWITCH, "use the CPU even where there is a GPU")
    tune: bool = _setting(True, SWITCH, "tune the optimizer, allocator, core pinning and matrix library")
    enable_cpu_affinity: bool = _setting(False, SWITCH, "keep each process on the cores nearest to its GPU")
    replicate: int | None = _setting(None, COUNT, "copies of the model (default: all the processes that are left)")
    shard: int | str = _setting(1, SHARDS, "processes to shard the model over: a number, all or machine")
    tensor: int = _setting(1, COUNT, "processes to split each planned layer over")
    context: int = _setting(1, COUNT, "processes to split each sequence over")
    pipeline: int = _setting(1, COUNT, "processes to divide the blocks among")
    split_points: tuple[str, ...] = _setting((), NAMES, "the blocks that begin a pipeline's later stages")
    schedule: str = _setting("1f1b", one_of("1f1b", "gpipe", "interleaved"), "the order of a pipeline's work")
    micro_batches: int | None = _setting(None, COUNT, "parts that a pipeline cuts a batch into (default: 4 a process)")
    blocks: tuple[str, ...] = _setting((), NAMES, "the modules to shard, recompute or compile one at a time")
    cpu_offload: bool = _setting(False, SWITCH, "keep the shards in the host's memory")
    activation_checkpointing: bool = _setting(False, SWITCH, "run each block's forward again in backward")
    compile: str | bool = _setting(False, BACKEND, "compile the blocks: true, or a backend of torch.compile")
    gradient_compression: str = _setting("no", one_of("no", "bf16", "powersgd"), "send less of the gradients")
    powersgd_rank: int = _setting(4, COUNT, "the rank at which powersgd sends each matrix")
    zero_stage: int = _setting(0, whole_number(0, 3), "train on DeepSpeed, at this ZeRO stage")
    offload_optimizer_device: str = _setting("none", one_of("none", "cpu"), "where DeepSpeed keeps optimizer state")
    offload_param_device: str = _setting("none", one_of("none", "cpu"), "where it keeps weights, at stage 3")
    gradient_clipping: float = _setting(0.0, LIMIT, "the norm that DeepSpeed clips each gradient to")
    deepspeed_config_file: str | None = _setting(None, PATH, "train on DeepSpeed, with this JSON file")
    transport: str = _setting("auto", one_of("auto", "shm", "gloo"), "how CPU tensors travel")
    timeout: float = _setting(1800.0, SECONDS, "seconds that a process waits for the others")
    quiet: bool = _setting(False, SWITCH, "leave out the lines that say what is running")
    project_dir: str | None = _setting(None, LOCATION, "the folder for numbered checkpoints")
    keep_checkpoints: int | None = _setting(None, COUNT, "how many numbered checkpoints to keep")

    # Only the drop-in sets these.
    conventions: Conventions = Conventions()  # noqa: RUF009
    compile_options: Mapping[str, Any] = field(default_factory=dict, compare=False)


@dataclass(frozen=True)
class Launch(_Settings):
    """The settings that only the launcher reads."""

    num_processes: int | None = _setting(None, COUNT, "processes on all machines (default: one for each GPU, or 1)")
    processes_per_machine: int | None = _setting(None, COUNT, "processes on this machine")
    num_cpu_threads_per_process: int | None = _setting(None, COUNT, "threads (default: an equal share of the cores)")
    gpu_ids: str = _setting("all", DEVICES, "the GPUs of this machine to use")
    multi_gpu: bool = _setting(False, SWITCH, "refuse to run without GPUs")
    fork: bool = _setting(True, SWITCH, "import torch once and fork, where that is safe")
    num_machines: tuple[int, int] = _setting((1, 1), SPAN, "machines, or the fewest and the most")
    machine_rank: int | None = _setting(None, INDEX, "this machine's place (default: the order of arrival)")
    main_process_ip: str | None = _setting(None, HOST, "the address of machine 0")
    main_process_port: int | None = _setting(None, PORT, "its port (default: 29500, or a free one on one machine)")
    rdzv_backend: str = _setting("static", one_of("static", "c10d"), "with c10d, machines rank in order of arrival")
    rdzv_id: str | None = _setting(None, NAME, "what tells this job's machines from others (default: the script)")
    join_timeout: float | None = _setting(None, SECONDS, "how long to wait for machines (default: timeout)")
    last_call_timeout: float = _setting(15.0, PAUSE, "how long to wait for more, once the fewest are there")
    max_restarts: int = _setting(0, INDEX, "how often to start again after a failure")
    grace_period: float | None = _setting(None, PAUSE, "time from SIGTERM to SIGKILL (default: no limit)")
    stall_seconds: float = _setting(60.0, SECONDS, "after how long a wait to print where each process is")
    log_dir: str | None = _setting(None, PATH, "a folder for each process's output")
    tee: int = _setting(0, whole_number(0, 3), "label lines by process: 1 on stdout, 2 on stderr, 3 on both")
    role: str = _setting("default", NAME, "the ROLE_NAME that torch's tools read")


S = TypeVar("S", bound=_Settings)


def table(settings: type[_Settings]) -> dict[str, Field[Any]]:
    return {setting.name: setting for setting in fields(settings) if setting.metadata}


SETTINGS = table(Config)
EVERY_SETTING = table(Launch) | SETTINGS


def kind_of(name: str) -> Kind:
    kind: Kind = EVERY_SETTING[name].metadata["kind"]
    return kind


def decide(settings: type[S], *layers: Layer) -> S:
    """Give each setting its value from the last layer that has one. A bad value is refused in any layer."""
    values, sources = {}, {}
    for name, setting in table(settings).items():
        for value, source in (layer[name] for layer in layers if name in layer):
            values[name], sources[name] = setting.metadata["kind"].read(value, source), source
    return settings(**values, sources=sources)


def show(value: Any) -> str:
    """A setting's value as a user would write it."""
    if isinstance(value, tuple):
        return ("," if all(isinstance(each, str) for each in value) else ":").join(
            map(str, dict.fromkeys(value))
        ) or "none"
    if value is None or isinstance(value, bool):
        return str(value).lower()
    return f"{value:g}" if isinstance(value, float) else str(value)


def from_arguments(arguments: Mapping[str, Any]) -> Layer:
    return {name: Given(value, f"The argument {name}") for name, value in arguments.items() if value is not None}


def from_environment() -> Layer:
    variables = {name: f"PACELINE_{name.upper()}" for name in EVERY_SETTING}
    return {
        name: Given(value, f"The environment variable {variable}")
        for name, variable in variables.items()
        if (value := environment.read_variable(variable)) is not None
    }


def resolve(arguments: Mapping[str, Any]) -> Config:
    """Default < the launcher's file < environment < the launcher's flags < arguments. `None` means not given."""
    file, flags = ({name: Given(*each) for name, each in layer.items()} for layer in environment.read_handed_down())
    return decide(Config, file, from_environment(), flags, from_arguments(arguments))
