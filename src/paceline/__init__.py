"""Run one PyTorch script on any number of processes and get the one-process result."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from paceline.config.errors import PacelineError

if TYPE_CHECKING:
    from paceline.accelerator import Accelerator
    from paceline.bigmodel.chains import cpu_offload_with_hook
    from paceline.bigmodel.dispatching import cpu_offload, disk_offload, dispatch_model, load_checkpoint_and_dispatch
    from paceline.bigmodel.layers import infer_auto_device_map
    from paceline.config.deepspeed import DeepSpeed
    from paceline.config.parallelism import Parallelism
    from paceline.launch.notebook import notebook_launcher
    from paceline.local_sgd import LocalSGD
    from paceline.parallel.empty import init_empty_weights
    from paceline.runtime.world import set_seed
    from paceline.tracking.logging import get_logger
    from paceline.training.batch_size import find_executable_batch_size

__all__ = [
    "Accelerator",
    "DeepSpeed",
    "LocalSGD",
    "PacelineError",
    "Parallelism",
    "cpu_offload",
    "cpu_offload_with_hook",
    "disk_offload",
    "dispatch_model",
    "find_executable_batch_size",
    "get_logger",
    "infer_auto_device_map",
    "init_empty_weights",
    "load_checkpoint_and_dispatch",
    "notebook_launcher",
    "set_seed",
]

# Loaded on first use, so that the command line starts without importing torch.
_HOMES = {
    "Accelerator": "paceline.accelerator",
    "DeepSpeed": "paceline.config.deepspeed",
    "LocalSGD": "paceline.local_sgd",
    "Parallelism": "paceline.config.parallelism",
    "cpu_offload": "paceline.bigmodel.dispatching",
    "cpu_offload_with_hook": "paceline.bigmodel.chains",
    "disk_offload": "paceline.bigmodel.dispatching",
    "dispatch_model": "paceline.bigmodel.dispatching",
    "find_executable_batch_size": "paceline.training.batch_size",
    "get_logger": "paceline.tracking.logging",
    "infer_auto_device_map": "paceline.bigmodel.layers",
    "init_empty_weights": "paceline.parallel.empty",
    "load_checkpoint_and_dispatch": "paceline.bigmodel.dispatching",
    "notebook_launcher": "paceline.launch.notebook",
    "set_seed": "paceline.runtime.world",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(_HOMES[name]), name)
    if name == "testing":
        return import_module("paceline.testing")
    raise AttributeError(f"module 'paceline' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "testing"]
