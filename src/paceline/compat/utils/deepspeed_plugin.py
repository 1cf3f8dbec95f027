"""DeepSpeed's JSON, and the plugin that holds it."""

import copy
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from paceline.compat._lacking import refuse
from paceline.compat._variables import fill, switch, variable
from paceline.config import settings
from paceline.config.deepspeed import AUTO, BATCH_KEYS, read_json
from paceline.config.errors import InvalidValueError
from paceline.runtime import world
from paceline.runtime.team import CPU
from paceline.zero import starting

_ZERO = "zero_optimization"


class HfDeepSpeedConfig:
    """Keys are paths, such as "zero_optimization.stage"."""

    def __init__(self, config_file_or_dict: Any) -> None:
        given = config_file_or_dict
        self.config = copy.deepcopy(given) if isinstance(given, Mapping) else read_json(Path(os.fspath(given)))

    def set_stage_and_offload(self) -> None:
        """They are read from `config` when they are asked for."""

    def find_config_node(self, ds_key_long: str) -> tuple[Any, str]:
        node, (*sections, key) = self.config, ds_key_long.split(".")
        for section in sections:
            node = node and node.get(section)
        return node, key

    def get_value(self, ds_key_long: str, default: Any = None) -> Any:
        node, key = self.find_config_node(ds_key_long)
        return node.get(key, default) if node else default

    def del_config_sub_tree(self, ds_key_long: str, must_exist: bool = False) -> None:
        node, key = self.find_config_node(ds_key_long)
        if node and key in node:
            del node[key]
        elif must_exist:
            raise InvalidValueError(f"DeepSpeed's JSON has no {ds_key_long}.")

    def is_true(self, ds_key_long: str) -> bool:
        return bool(self.get_value(ds_key_long))

    def is_false(self, ds_key_long: str) -> bool:
        return not self.get_value(ds_key_long, True)

    def is_zero2(self) -> bool:
        return bool(self.get_value(f"{_ZERO}.stage") == 2)

    def is_zero3(self) -> bool:
        return bool(self.get_value(f"{_ZERO}.stage") == 3)

    def is_offload(self) -> bool:
        return any(
            self.get_value(f"{_ZERO}.offload_{each}.device") in ("cpu", "nvme") for each in ("optimizer", "param")
        )


@dataclass
class DeepSpeedPlugin:
    hf_ds_config: Any = None
    gradient_accumulation_steps: Any = None
    gradient_clipping: Any = None
    zero_stage: Any = None
    is_train_batch_min: bool = True
    offload_optimizer_device: str | None = None
    offload_param_device: str | None = None
    offload_optimizer_nvme_path: str | None = None
    offload_param_nvme_path: str | None = None
    zero3_init_flag: bool | None = None
    zero3_save_16bit_model: bool | None = None
    transformer_moe_cls_names: str | None = None

    selected = False

    def __post_init__(self) -> None:
        launched = settings.resolve({})
        for name in launched.sources.keys() & vars(self).keys():
            vars(self)[name] = getattr(launched, name) if vars(self)[name] is None else vars(self)[name]
        fill(self, "ACCELERATE_DEEPSPEED_", zero_stage=2, offload_optimizer_device="none", offload_param_device="none")
        fill(self, "ACCELERATE_", gradient_accumulation_steps=AUTO, gradient_clipping=AUTO)
        for name, number in (("gradient_accumulation_steps", int), ("gradient_clipping", float)):
            vars(self)[name] = AUTO if vars(self)[name] in (AUTO, "none") else number(vars(self)[name])
        if self.transformer_moe_cls_names:
            refuse("transformer_moe_cls_names", "DeepSpeed's leaf modules")
        given = (
            self.hf_ds_config or launched.deepspeed_config_file or variable("ACCELERATE_DEEPSPEED_CONFIG_FILE", "none")
        )
        given = self._blank() if given == "none" else given
        self.hf_ds_config = given if isinstance(given, HfDeepSpeedConfig) else HfDeepSpeedConfig(given)
        self.deepspeed_config = self.hf_ds_config.config
        self.deepspeed_config.setdefault(_ZERO, {"stage": 0})
        self.deepspeed_config.setdefault("gradient_accumulation_steps", 1)
        self.deepspeed_config["steps_per_print"] = math.inf
        self.deepspeed_config_process(must_match=False, **self._fillings())
        self.zero_stage = self.get_value(f"{_ZERO}.stage", 0)
        builds_in_slices = (
            switch("ACCELERATE_DEEPSPEED_ZERO3_INIT", True) if self.zero3_init_flag is None else self.zero3_init_flag
        )
        self.zero3_init_flag = self.zero_stage == 3 and builds_in_slices
        self._connect()

    @property
    def precision(self) -> str | None:
        return next((name for name in ("bf16", "fp16") if self.get_value(f"{name}.enabled") is True), None)

    def content(self) -> dict[str, Any]:
        """The JSON as Paceline takes it. The Accelerator has the window and the batches, and stage 0 runs as 1."""
        left_out = (*BATCH_KEYS, "gradient_accumulation_steps", "steps_per_print", "checkpoint")
        content = {key: value for key, value in self.deepspeed_config.items() if key not in left_out}
        return content | {_ZERO: content[_ZERO] | {"stage": max(self.get_value(f"{_ZERO}.stage", 0), 1)}}

    def complete(self, batch_sizes: Sequence[int], steps: int, processes: int, dummies: Sequence[Any]) -> None:
        """Fill in the "auto" values that follow from what is being prepared."""
        values: dict[str, Any] = {"gradient_clipping": 1.0, "gradient_accumulation_steps": steps}
        if batch_sizes:
            size = (min if self.is_train_batch_min else max)(batch_sizes)
            values |= {"train_micro_batch_size_per_gpu": size, "train_batch_size": size * steps * processes}
        for dummy in dummies:
            values |= dummy.fillings()
        self.deepspeed_config_process(must_match=False, **values)

    def is_auto(self, ds_key_long: str) -> bool:
        return bool(self.get_value(ds_key_long) == AUTO)

    def get_value(self, ds_key_long: str, default: Any = None) -> Any:
        return self.hf_ds_config.get_value(ds_key_long, default)

    def fill_match(self, ds_key_long: str, mismatches: Any = None, must_match: bool = True, **kwargs: Any) -> None:
        (node, key), value = self.hf_ds_config.find_config_node(ds_key_long), kwargs.get(ds_key_long)
        if node and key in node and value is not None:
            if node[key] == AUTO:
                node[key] = value
            elif must_match and node[key] != value and mismatches is not None:
                mismatches.append(f"{ds_key_long} is {node[key]} in the JSON, but {value} here")

    def deepspeed_config_process(
        self, prefix: str = "", mismatches: Any = None, config: Any = None, must_match: bool = True, **kwargs: Any
    ) -> None:
        found = [] if mismatches is None else mismatches
        for key in kwargs:
            self.fill_match(key, found, must_match, **kwargs)
        if found and mismatches is None:
            raise InvalidValueError(f'{"; ".join(found)}. Write "auto", or make them agree.')

    def set_mixed_precision(self, mixed_precision: str) -> None:
        if self.precision not in (None, mixed_precision) and mixed_precision != "no":
            raise InvalidValueError(
                f"DeepSpeed's JSON enables {self.precision}, but mixed_precision is {mixed_precision}."
            )
        for name in ("bf16", "fp16"):
            section = self.deepspeed_config.setdefault(name, {})
            section["enabled"] = mixed_precision == name if section.get("enabled", AUTO) == AUTO else section["enabled"]

    def set_deepspeed_weakref(self) -> None:
        """From now on transformers builds a model in slices, at stage 3."""
        if self.zero3_init_flag and find_spec("transformers"):
            content = self.content() | {"train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": 1}
            self.dschf = import_module("transformers.integrations").HfDeepSpeedConfig(content)

    def is_zero3_init_enabled(self) -> bool:
        return bool(self.zero3_init_flag)

    @contextmanager
    def zero3_init_context_manager(self, enable: bool = False) -> Iterator[None]:
        before = self.zero3_init_flag
        try:
            self._set_zero3_init(enable)
            yield
        finally:
            self._set_zero3_init(before)

    def select(self, _from_accelerator_state: bool = False) -> None:
        self.selected = True
        self._connect()
        self.set_deepspeed_weakref()

    def _connect(self) -> None:
        """At stage 3 a model may be built in slices, before anything is prepared."""
        if self.zero_stage == 3 and (job := world.current()):
            starting.connect(job, job.streams.device or CPU)

    def _set_zero3_init(self, is_on: bool | None) -> None:
        self.zero3_init_flag, self.dschf = is_on, None
        self.set_deepspeed_weakref()

    def _blank(self) -> dict[str, Any]:
        zero = {"stage": AUTO, "offload_optimizer": {"device": AUTO}, "offload_param": {"device": AUTO}}
        return dict.fromkeys((*BATCH_KEYS, "gradient_accumulation_steps", "gradient_clipping"), AUTO) | {_ZERO: zero}

    def _fillings(self) -> dict[str, Any]:
        return {
            "gradient_accumulation_steps": self.gradient_accumulation_steps,
            "gradient_clipping": self.gradient_clipping,
            f"{_ZERO}.stage": self.zero_stage,
            f"{_ZERO}.offload_optimizer.device": self.offload_optimizer_device,
            f"{_ZERO}.offload_param.device": self.offload_param_device,
            f"{_ZERO}.stage3_gather_16bit_weights_on_model_save": bool(self.zero3_save_16bit_model),
        }
