"""What is installed, and what the machine can do. Whatever Paceline cannot use counts as absent."""

from collections.abc import Callable
from importlib.util import find_spec

import torch

from paceline.compat._variables import switch
from paceline.compat.utils.versions import compare_versions


def _finds(*packages: str) -> Callable[[], bool]:
    return lambda: any(map(find_spec, packages))


def _has(kind: str) -> Callable[[bool], bool]:
    def is_available(check_device: bool = False) -> bool:
        return hasattr(torch, kind) and bool(getattr(torch, kind).is_available())

    return is_available


is_aim_available = _finds("aim")
is_amdsmi_available = _finds("amdsmi")
is_boto3_available = _finds("boto3")
is_clearml_available = _finds("clearml")
is_comet_ml_available = _finds("comet_ml")
is_datasets_available = _finds("datasets")
is_deepspeed_available = _finds("deepspeed")
is_dvclive_available = _finds("dvclive")
is_matplotlib_available = _finds("matplotlib")
is_mlflow_available = _finds("mlflow")
is_pandas_available = _finds("pandas")
is_peft_available = _finds("peft")
is_pynvml_available = _finds("pynvml")
is_pytest_available = _finds("pytest")
is_schedulefree_available = _finds("schedulefree")
is_swanlab_available = _finds("swanlab")
is_tensorboard_available = _finds("tensorboard", "tensorboardX")
is_timm_available = _finds("timm")
is_torchao_available = _finds("torchao")
is_torchdata_available = is_torchdata_stateful_dataloader_available = _finds("torchdata")
is_torchvision_available = _finds("torchvision")
is_tqdm_available = _finds("tqdm")
is_trackio_available = _finds("trackio")
is_transformers_available = _finds("transformers")
is_triton_available = _finds("triton")
is_wandb_available = _finds("wandb")
is_4bit_bnb_available = is_8bit_bnb_available = _finds("bitsandbytes")
is_lomo_available = is_megatron_lm_available = is_sagemaker_available = is_habana_gaudi1 = _finds()
is_transformer_engine_available = is_transformer_engine_mxfp8_available = _finds()

is_mlu_available, is_musa_available, is_neuron_available = map(_has, ("mlu", "musa", "neuron"))
is_npu_available, is_sdaa_available, is_xpu_available = map(_has, ("npu", "sdaa", "xpu"))


def is_cuda_available() -> bool:
    return torch.cuda.device_count() > 0  # which, unlike is_available, starts no driver


def is_rocm_available() -> bool:
    return torch.version.hip is not None and is_cuda_available()


def is_hpu_available(init_hccl: bool = False) -> bool:
    return _has("hpu")(False)


def is_mps_available(min_version: str = "1.12") -> bool:
    return torch.backends.mps.is_available()


def is_torch_xla_available(check_is_tpu: bool = False, check_is_gpu: bool = False) -> bool:
    return False


def is_xccl_available() -> bool:
    return torch.distributed.is_xccl_available()


def is_torch_distributed_available() -> bool:
    return torch.distributed.is_available()


def is_bnb_available(min_version: str | None = None) -> bool:
    return is_8bit_bnb_available() and compare_versions("bitsandbytes", ">=", min_version or "0")


def is_bf16_available(ignore_tpu: bool = False) -> bool:
    return not is_cuda_available() or torch.cuda.is_bf16_supported()


def is_fp16_available() -> bool:
    return True


def is_fp8_available() -> bool:
    return is_torchao_available()


def is_rich_available() -> bool:
    return bool(find_spec("rich") and switch("ACCELERATE_ENABLE_RICH"))
