"""Named choices."""

from enum import Enum, EnumType, StrEnum, auto
from typing import Any, Self


class _Searchable(EnumType):
    def __contains__(cls, value: object) -> bool:
        return any(value == member for member in cls.__members__.values())  # type: ignore[var-annotated]


class BaseEnum(StrEnum, metaclass=_Searchable):
    @classmethod
    def _missing_(cls, value: object) -> Self | None:
        return next((member for member in cls if member.lower() == str(value).lower()), None)

    @classmethod
    def list(cls) -> list[str]:
        return [member.value for member in cls]


def _named(names: str) -> Any:
    return {name: name for name in names.split()}


class DistributedType(str, Enum):  # noqa: UP042  (scripts print it, and expect the class's name)
    NO = "NO"
    MULTI_CPU = "MULTI_CPU"
    MULTI_GPU = "MULTI_GPU"
    MULTI_NPU = "MULTI_NPU"
    MULTI_MLU = "MULTI_MLU"
    MULTI_SDAA = "MULTI_SDAA"
    MULTI_MUSA = "MULTI_MUSA"
    MULTI_XPU = "MULTI_XPU"
    MULTI_HPU = "MULTI_HPU"
    MULTI_NEURON = "MULTI_NEURON"
    DEEPSPEED = "DEEPSPEED"
    FSDP = "FSDP"
    XLA = "XLA"
    MEGATRON_LM = "MEGATRON_LM"


class LoggerType(BaseEnum):
    ALL = auto()
    AIM = auto()
    TENSORBOARD = auto()
    WANDB = auto()
    TRACKIO = auto()
    COMETML = "comet_ml"
    MLFLOW = auto()
    CLEARML = auto()
    DVCLIVE = auto()
    SWANLAB = auto()


class DDPCommunicationHookType(BaseEnum):
    NO = auto()
    FP16 = auto()
    BF16 = auto()
    POWER_SGD = auto()
    BATCHED_POWER_SGD = auto()


def _choices(name: str, members: Any) -> Any:
    return BaseEnum(name, members, module=__name__)  # type: ignore[call-arg]


PrecisionType = _choices("PrecisionType", "NO FP8 FP16 BF16")
RNGType = _choices("RNGType", "TORCH CUDA MLU SDAA MUSA NPU XLA XPU HPU NEURON GENERATOR")
CustomDtype = _choices("CustomDtype", "FP8 INT4 INT2")
FP8BackendType = _choices("FP8BackendType", _named("NO TE AO"))
ComputeEnvironment = _choices("ComputeEnvironment", _named("LOCAL_MACHINE AMAZON_SAGEMAKER"))
SageMakerDistributedType = _choices("SageMakerDistributedType", _named("NO DATA_PARALLEL MODEL_PARALLEL"))
DynamoBackend = _choices(
    "DynamoBackend",
    _named(
        """NO EAGER AOT_EAGER INDUCTOR AOT_TS_NVFUSER NVPRIMS_NVFUSER CUDAGRAPHS OFI FX2TRT ONNXRT TENSORRT
        AOT_TORCHXLA_TRACE_ONCE TORCHXLA_TRACE_ONCE TVM HPU_BACKEND NEURON"""
    ),
)
