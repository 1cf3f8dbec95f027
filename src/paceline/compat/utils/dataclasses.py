"""Settings that a script hands to the Accelerator."""

import copy
from collections.abc import Callable
from dataclasses import MISSING, dataclass, field, fields
from datetime import timedelta
from typing import Any

import torch
from torch import nn

from paceline.compat._lacking import lacking, refuse
from paceline.compat._variables import switch, variable
from paceline.compat.utils.deepspeed_plugin import DeepSpeedPlugin
from paceline.compat.utils.enums import (
    BaseEnum,
    ComputeEnvironment,
    CustomDtype,
    DDPCommunicationHookType,
    DistributedType,
    DynamoBackend,
    FP8BackendType,
    LoggerType,
    PrecisionType,
    RNGType,
    SageMakerDistributedType,
)
from paceline.compat.utils.fsdp_plugin import FullyShardedDataParallelPlugin

TERecipeKwargs = lacking("TERecipeKwargs", "Transformer Engine")
MegatronLMPlugin = lacking("MegatronLMPlugin", "Megatron-LM")
BnbQuantizationConfig = lacking("BnbQuantizationConfig", "bitsandbytes loading of its own")
DeepSpeedSequenceParallelConfig = lacking("DeepSpeedSequenceParallelConfig", "DeepSpeed's sequence parallelism")


@dataclass
class KwargsHandler:
    def to_dict(self) -> dict[str, Any]:
        return copy.deepcopy(vars(self))

    def to_kwargs(self) -> dict[str, Any]:
        """What differs from the defaults."""
        defaults: dict[str, Any] = {
            each.name: each.default if each.default is not MISSING else {} for each in fields(self)
        }
        return {name: value for name, value in self.to_dict().items() if value != defaults.get(name, MISSING)}


@dataclass
class AutocastKwargs(KwargsHandler):
    enabled: bool = True
    cache_enabled: bool | None = None


@dataclass
class DistributedDataParallelKwargs(KwargsHandler):
    dim: int = 0
    broadcast_buffers: bool = True
    bucket_cap_mb: int = 25
    find_unused_parameters: bool = False
    check_reduction: bool = False
    gradient_as_bucket_view: bool = False
    static_graph: bool = False
    comm_hook: DDPCommunicationHookType = DDPCommunicationHookType.NO
    comm_wrapper: DDPCommunicationHookType = DDPCommunicationHookType.NO
    comm_state_option: dict[str, Any] = field(default_factory=dict)

    def to_dict(self, ignore_keys: Any = ("comm_hook", "comm_wrapper", "comm_state_option")) -> dict[str, Any]:
        return {name: value for name, value in super().to_dict().items() if name not in ignore_keys}

    def register_comm_hook(self, model: nn.Module) -> None:
        refuse("register_comm_hook", "torch's own reducer; pass this handler to the Accelerator")


@dataclass
class GradScalerKwargs(KwargsHandler):
    init_scale: float = 65536.0
    growth_factor: float = 2.0
    backoff_factor: float = 0.5
    growth_interval: int = 2000
    enabled: bool = True


@dataclass
class InitProcessGroupKwargs(KwargsHandler):
    backend: str | None = "nccl"
    init_method: str | None = None
    timeout: timedelta | None = None


@dataclass
class AORecipeKwargs(KwargsHandler):
    config: Any = None
    module_filter_func: Callable[..., bool] | None = None
    pad_inner_dim: bool | None = None
    enable_fsdp_float8_all_gather: bool | None = None


@dataclass
class ProfileKwargs(KwargsHandler):
    activities: list[str] | None = None
    schedule_option: dict[str, int] | None = None
    on_trace_ready: Callable[[Any], None] | None = None
    record_shapes: bool = False
    profile_memory: bool = False
    with_stack: bool = False
    with_flops: bool = False
    with_modules: bool = False
    output_trace_dir: str | None = None

    def options(self) -> dict[str, Any]:
        """Those of `torch.profiler.profile`."""
        options = {
            name: value for name, value in vars(self).items() if name not in ("output_trace_dir", "schedule_option")
        }
        activities = self.activities and [
            getattr(torch.profiler.ProfilerActivity, each.upper()) for each in self.activities
        ]
        schedule = self.schedule_option and torch.profiler.schedule(**self.schedule_option)
        return options | {"activities": activities or None, "schedule": schedule or None}

    def build(self) -> torch.profiler.profile:
        return torch.profiler.profile(**self.options())


@dataclass
class DataLoaderConfiguration:
    split_batches: bool = False
    dispatch_batches: bool | None = None
    even_batches: bool = True
    use_seedable_sampler: bool = False
    data_seed: int | None = None
    non_blocking: bool = False
    use_stateful_dataloader: bool = False


@dataclass
class ProjectConfiguration:
    project_dir: Any = None
    logging_dir: Any = None
    automatic_checkpoint_naming: bool = False
    total_limit: int | None = None
    iteration: int = 0
    save_on_each_node: bool = False

    def __post_init__(self) -> None:
        self.set_directories(self.project_dir)

    def set_directories(self, project_dir: Any = None) -> None:
        self.project_dir = project_dir
        self.logging_dir = project_dir if self.logging_dir is None else self.logging_dir


@dataclass
class GradientAccumulationPlugin(KwargsHandler):
    num_steps: int | None = None
    adjust_scheduler: bool = True
    sync_with_dataloader: bool = True
    sync_each_batch: bool = False


@dataclass
class TorchDynamoPlugin(KwargsHandler):
    backend: Any = None
    mode: str | None = None
    fullgraph: bool | None = None
    dynamic: bool | None = None
    options: Any = None
    disable: bool = False
    use_regional_compilation: bool | None = None

    def __post_init__(self) -> None:
        self.backend = DynamoBackend(self.backend or variable("ACCELERATE_DYNAMO_BACKEND", "no"))
        self.mode = self.mode or variable("ACCELERATE_DYNAMO_MODE", "default")
        self.fullgraph = self.fullgraph or switch("ACCELERATE_DYNAMO_USE_FULLGRAPH")
        self.dynamic = switch("ACCELERATE_DYNAMO_USE_DYNAMIC", None) if self.dynamic is None else self.dynamic

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"backend": self.backend.lower()}

    def to_kwargs(self) -> dict[str, Any]:
        """Those of `torch.compile`."""
        unsaid = {"backend": "no", "mode": "default", "fullgraph": False}
        given = {name: value for name, value in super().to_kwargs().items() if value != unsaid.get(name)}
        return {name: value for name, value in given.items() if name != "use_regional_compilation"}


@dataclass
class TensorInformation:
    shape: torch.Size
    dtype: torch.dtype


@dataclass
class TorchTensorParallelPlugin:
    tp_size: int = 1
    torch_device_mesh: Any = None


@dataclass
class TorchContextParallelConfig:
    cp_comm_strategy: str | None = None


@dataclass
class TorchTensorParallelConfig:
    enable_async_tp: bool = False


def get_module_class_from_name(module: nn.Module, name: str) -> type[nn.Module] | None:
    return next((type(each) for each in module.modules() if type(each).__name__ == name), None)
