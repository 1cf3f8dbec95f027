"""DeepSpeed's settings: a few options, or the user's own JSON with its "auto" values filled in."""

import copy
import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from importlib.util import find_spec
from os import PathLike
from pathlib import Path
from typing import Any

from paceline.config import files
from paceline.config.errors import PacelineError, suggest
from paceline.config.settings import Config, kind_of

AUTO = "auto"
_DETAILS = ("offload_optimizer_device", "offload_param_device", "gradient_clipping")
_PLACES = {
    "zero_stage": "zero_optimization.stage",
    "offload_optimizer_device": "zero_optimization.offload_optimizer.device",
    "offload_param_device": "zero_optimization.offload_param.device",
    "gradient_clipping": "gradient_clipping",
    "gradient_accumulation_steps": "gradient_accumulation_steps",
}
BATCH_KEYS = ("train_batch_size", "train_micro_batch_size_per_gpu")
_SECTIONS = ("zero_optimization", "bf16", "fp16", "optimizer", "scheduler", "data_types", "comms_logger")
# DeepSpeed ignores a key that it does not know, and most others that it does change what is computed.
_KEYS = (
    *_SECTIONS,
    *BATCH_KEYS,
    *("gradient_clipping", "gradient_accumulation_steps", "communication_data_type", "prescale_gradients"),
    *("gradient_predivide_factor", "zero_allow_untested_optimizer", "zero_force_ds_cpu_optimizer", "log_level"),
    *("steps_per_print", "wall_clock_breakdown", "memory_breakdown", "dump_state"),
)
_INEXACT = ("zenflow", "reflow", *(f"zero_quantized_{x}" for x in ("weights", "nontrainable_weights", "gradients")))


@dataclass(frozen=True, kw_only=True)
class DeepSpeed:
    """What is left as None comes from `config`, or from the other settings."""

    zero_stage: int | None = None
    """1 shards the optimizer's state, 2 also the gradients, and 3 also the weights. 0 turns DeepSpeed off."""
    offload_optimizer_device: str | None = None
    offload_param_device: str | None = None
    gradient_clipping: float | None = None
    config: str | PathLike[str] | Mapping[str, Any] | None = None
    """DeepSpeed's JSON: its path, or its content."""

    def arguments(self) -> dict[str, Any]:
        return vars(self) | {"deepspeed_config_file": None if isinstance(self.config, Mapping) else self.config}


def adopt(config: Config, given: object) -> tuple[Config, dict[str, Any]]:
    """The settings with those of the JSON among them, and the JSON. `zero_stage` then says whether DeepSpeed is on."""
    if "zero_stage" in config.sources and not config.zero_stage:
        return config, {}
    if not (isinstance(given, Mapping) or config.deepspeed_config_file or config.zero_stage):
        for name in config.sources.keys() & _DETAILS:
            raise PacelineError(f"{config.sources[name]} is for DeepSpeed, which is off. Set zero_stage too.")
        return config, {}
    if not find_spec("deepspeed"):
        raise PacelineError("DeepSpeed is not installed. Run: pip install 'paceline[deepspeed]'")
    path = None if isinstance(given, Mapping) else config.deepspeed_config_file
    where = path or "the DeepSpeed config"
    content = _checked(
        read_json(Path(path).expanduser()) if path else given if isinstance(given, Mapping) else {}, where
    )
    for name, (value, place) in _settings_in(content, config).items():
        source = f"The key {place} in {where}"
        value = kind_of(name).read(value, source)
        if name in config.sources and value != getattr(config, name):
            raise PacelineError(
                f"{source} sets {name} to {value!r}. {config.sources[name]} sets it to {getattr(config, name)!r}. "
                'Write "auto" in the JSON, or make them agree.'
            )
        config = replace(config, **{name: value}, sources={**config.sources, name: source})
    if not config.zero_stage:
        raise PacelineError(f"DeepSpeed needs a ZeRO stage of 1, 2 or 3, and {where} has none. Set zero_stage.")
    if config.offload_param_device != "none" and config.zero_stage < 3:
        raise PacelineError(f"{config.sources['offload_param_device']} offloads weights, which takes ZeRO stage 3.")
    return config, content


def for_engine(content: Mapping[str, Any], config: Config, width: int | None, parameters: int) -> dict[str, Any]:
    """The loader, the window and the script's optimizer decide what is left out here. `width` is the model's."""
    bucket = min(width**2 if width else parameters, 500_000_000)
    sizes = {"reduce_bucket_size": bucket, "stage3_prefetch_bucket_size": bucket * 9 // 10}
    sizes |= {"stage3_param_persistence_threshold": 10 * width} if width else {}
    given = content.get("zero_optimization", {})
    zero: dict[str, Any] = {"reduce_bucket_size": min(parameters, 500_000_000)} | without_auto(given)
    zero |= {key: size for key, size in sizes.items() if given.get(key) == AUTO} | {"stage": config.zero_stage}
    zero["round_robin_gradients"] = False  # with it, DeepSpeed reads the wrong slices back as a parameter
    for key in ("offload_optimizer", "offload_param"):
        if not isinstance(zero.get(key) or {}, Mapping):
            raise PacelineError(f"{key} in the DeepSpeed config must be a JSON object.")
        zero[key] = (zero.get(key) or {}) | {"device": getattr(config, f"{key}_device")}
    if zero["offload_optimizer"].get("ratio", 1) != 1:
        raise PacelineError("offload_optimizer.ratio keeps state where save_state cannot read it. Remove it.")
    zero.pop("compute_grad_norm", None)  # clip_grad_norm_ needs it
    if config.zero_stage == 1:
        zero["overlap_comm"] = False  # which DeepSpeed has only for windows of its own
        sums_in_fp32 = content.get("data_types", {}).get("grad_accum_dtype") == "fp32"
        if sums_in_fp32 and config.mixed_precision == "bf16" and config.offload_optimizer_device == "none":
            raise PacelineError("grad_accum_dtype fp32 with bf16 needs ZeRO stage 2 or 3.")
    result = {key: value for key, value in without_auto(content).items() if key not in ("optimizer", "scheduler")}
    for name in ("bf16", "fp16"):
        result[name] = result.get(name, {}) | {"enabled": config.mixed_precision == name}
    result.pop("train_batch_size", None)
    if isinstance(result.get("steps_per_print"), str):  # "inf"
        del result["steps_per_print"]
    if result.get("communication_data_type", "fp32") not in ("fp32", config.mixed_precision):
        raise PacelineError("communication_data_type would round the gradients. Remove it, or use that precision.")
    return result | {
        "zero_optimization": zero,
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        "managed_gradient_accumulation": False,
        "gradient_clipping": config.gradient_clipping,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
    }


def without_auto(section: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: without_auto(value) if isinstance(value, Mapping) else value
        for key, value in section.items()
        if value != AUTO
    }


def read_json(path: Path) -> Any:
    import hjson  # as DeepSpeed does, which allows comments and trailing commas

    def once_each(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        keys = [key for key, _ in pairs]
        if len(set(keys)) < len(keys):
            raise PacelineError(f"{path} sets {max(keys, key=keys.count)} twice. Remove one.")
        return dict(pairs)

    try:
        return hjson.loads(files.read_text(path), object_pairs_hook=once_each)
    except (ValueError, RecursionError) as error:
        raise PacelineError(f"{path} is not valid JSON: {error}") from None


def _checked(content: Any, where: str) -> dict[str, Any]:
    if not isinstance(content, Mapping):
        raise PacelineError(f"{where} must hold a JSON object.")
    kept = {}
    for key, value in content.items():
        key = "bf16" if key == "bfloat16" else key
        if key in _KEYS:
            kept[key] = copy.deepcopy(value)
        elif value and not (isinstance(value, Mapping) and not value.get("enabled", any(value.values()))):
            raise PacelineError(f"{where} has {key!r}, which Paceline does not pass on.{suggest(str(key), _KEYS)}")
    for key in kept.keys() & _SECTIONS:
        if not isinstance(kept[key], Mapping):
            raise PacelineError(f"{key} in {where} must be a JSON object.")
    for key in filter(kept.get("zero_optimization", {}).get, _INEXACT):
        raise PacelineError(f"{where} has {key}, whose result depends on the number of processes. Remove it.")
    return kept


def _settings_in(content: Mapping[str, Any], config: Config) -> dict[str, tuple[Any, str]]:
    def at(place: str) -> Any:
        value: Any = content
        for key in place.split("."):
            value = value.get(key, AUTO) if isinstance(value, Mapping) else AUTO
        return value

    found = {name: (at(place), place) for name, place in _PLACES.items() if at(place) != AUTO}
    if at("zero_optimization.cpu_offload") is True:  # its earlier spelling
        found["offload_optimizer_device"] = "cpu", "zero_optimization.cpu_offload"
    if at("bf16.enabled") is at("fp16.enabled") is True:
        raise PacelineError("DeepSpeed's JSON enables both bf16 and fp16. Choose one.")
    for name in ("bf16", "fp16"):
        if (enabled := at(place := f"{name}.enabled")) not in (True, False, AUTO):
            raise PacelineError(f'{place} is {json.dumps(enabled)}, but must be true, false or "auto".')
        if enabled is True or (enabled is False and config.mixed_precision == name):
            found["mixed_precision"] = name if enabled else "no", place
    return found
