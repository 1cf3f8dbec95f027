"""FSDP's settings. Those of either version become Paceline's sharding, which is on FSDP2."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from paceline.compat._lacking import refuse
from paceline.compat._variables import fill, switch, variable
from paceline.compat.utils.constants import FSDP_STATE_DICT_TYPE
from paceline.config import kinds, spellings
from paceline.config.errors import InvalidValueError
from paceline.config.settings import Config

_PRECISIONS = {"fp8": torch.bfloat16, "bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


@dataclass
class FullyShardedDataParallelPlugin:
    fsdp_version: int | None = None
    sharding_strategy: Any = None
    reshard_after_forward: Any = None
    backward_prefetch: Any = None
    mixed_precision_policy: Any = None
    auto_wrap_policy: Any = None
    cpu_offload: Any = None
    ignored_modules: Any = None
    state_dict_type: Any = None
    state_dict_config: Any = None
    optim_state_dict_config: Any = None
    limit_all_gathers: bool = True
    use_orig_params: bool | None = None
    param_init_fn: Any = None
    sync_module_states: bool | None = None
    forward_prefetch: bool | None = None
    activation_checkpointing: bool | None = None
    activation_checkpointing_offload: bool | None = None
    cpu_ram_efficient_loading: bool | None = None
    transformer_cls_names_to_wrap: Any = None
    min_num_params: int | None = None

    def __post_init__(self) -> None:
        version = self.fsdp_version or variable("FSDP_VERSION", 1, kinds.COUNT)
        self.fsdp_version = 2  # so that callers take their FSDP2 route
        fill(self, "FSDP_", sharding_strategy=None, reshard_after_forward=None, ignored_modules=None)
        fill(self, "FSDP_", activation_checkpointing=False, activation_checkpointing_offload=False)
        self.cpu_offload = switch("FSDP_OFFLOAD_PARAMS") if self.cpu_offload is None else self.cpu_offload
        names = self.transformer_cls_names_to_wrap or variable("FSDP_TRANSFORMER_CLS_TO_WRAP")
        self.transformer_cls_names_to_wrap = names and list(kinds.NAMES.read(names, "transformer_cls_names_to_wrap"))
        default = "FULL_STATE_DICT" if version == 1 else "SHARDED_STATE_DICT"
        self.set_state_dict_type(self.state_dict_type or variable("FSDP_STATE_DICT_TYPE", default))
        if isinstance(self.mixed_precision_policy, str):
            self.set_mixed_precision(self.mixed_precision_policy, override=True)

    def settings(self, launched: Config, precision: str) -> dict[str, Any]:
        """Paceline's, where this plugin has an opinion."""
        if self.activation_checkpointing_offload:
            refuse("activation_checkpointing_offload", "offloaded activations")
        given = [each for each in (self.sharding_strategy, self.reshard_after_forward) if each is not None]
        degrees = (spellings.shard_of(getattr(each, "name", each), "The sharding strategy") for each in given)
        policy = self.mixed_precision_policy
        dtype = policy.get("param_dtype") if isinstance(policy, dict) else getattr(policy, "param_dtype", None)
        offloads = getattr(self.cpu_offload, "offload_params", hasattr(self.cpu_offload, "pin_memory"))
        chosen = {
            "shard": next(filter(None, degrees), None if "shard" in launched.sources else "all"),
            "blocks": self.transformer_cls_names_to_wrap,
            "cpu_offload": offloads or self.cpu_offload in (True, 1),
            "activation_checkpointing": self.activation_checkpointing,
            "mixed_precision": precision == "no" and {torch.bfloat16: "bf16", torch.float16: "fp16"}.get(dtype),  # type: ignore[arg-type]
        }
        return {name: value for name, value in chosen.items() if value}

    @property
    def saves_shards(self) -> bool:
        return "FULL" not in str(self.state_dict_type)

    def ignored_parameters(self, model: nn.Module) -> Iterator[nn.Parameter]:
        return parameters_of_modules(self.ignored_modules, model)

    def set_state_dict_type(self, state_dict_type: Any = None) -> None:
        from torch.distributed.fsdp import StateDictType

        given = state_dict_type or self.state_dict_type
        name = str(getattr(given, "name", given)).upper()
        name = FSDP_STATE_DICT_TYPE[int(name) - 1] if name in ("1", "2", "3") else name
        if name not in FSDP_STATE_DICT_TYPE:
            raise InvalidValueError(f"state_dict_type is {given!r}, but must be one of {FSDP_STATE_DICT_TYPE}.")
        self.state_dict_type = StateDictType[name]

    def set_auto_wrap_policy(self, model: nn.Module) -> None:
        """The repeated blocks are found as the model is prepared."""

    def set_mixed_precision(self, mixed_precision: Any, buffer_autocast: bool = False, override: bool = False) -> None:
        from torch.distributed.fsdp import MixedPrecisionPolicy

        if (dtype := _PRECISIONS.get(mixed_precision, mixed_precision)) not in _PRECISIONS.values():
            raise InvalidValueError(f"FSDP's precision is {mixed_precision!r}, but must be one of {list(_PRECISIONS)}.")
        if override or self.mixed_precision_policy is None:
            self.mixed_precision_policy = MixedPrecisionPolicy(dtype, dtype, dtype)


def parameters_of_modules(modules: Any, model: nn.Module) -> Iterator[nn.Parameter]:
    """`modules` may be a regular expression for their paths."""
    if isinstance(modules, str):
        modules = [each for path, each in model.named_modules() if re.fullmatch(modules, path)]
    return (parameter for module in modules or () for parameter in module.parameters())
