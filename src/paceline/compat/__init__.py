"""Accelerate 1.16's API, with its meanings, on Paceline. The drop-in's `accelerate` is this package."""

from importlib import import_module
from importlib.util import find_spec
from typing import Any

__version__ = "1.16.0"

# Loaded on first use, so that the command line starts without importing torch.
_EXPORTS = {
    "accelerator": "Accelerator",
    "big_modeling": """cpu_offload cpu_offload_with_hook disk_offload dispatch_model init_empty_weights init_on_device
        load_checkpoint_and_dispatch""",
    "data_loader": "skip_first_batches",
    "launchers": "debug_launcher notebook_launcher",
    "parallelism_config": "ParallelismConfig",
    "state": "PartialState",
    "utils": """AutocastKwargs DataLoaderConfiguration DDPCommunicationHookType DeepSpeedPlugin
        DistributedDataParallelKwargs DistributedType FullyShardedDataParallelPlugin GradScalerKwargs
        InitProcessGroupKwargs ProfileKwargs find_executable_batch_size infer_auto_device_map is_rich_available
        load_checkpoint_in_model synchronize_rng_states""",
}
_HOMES = {name: home for home, names in _EXPORTS.items() for name in names.split()}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    if name.isidentifier() and not name.startswith("_") and find_spec(f"{__name__}.{name}"):
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module 'accelerate' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
