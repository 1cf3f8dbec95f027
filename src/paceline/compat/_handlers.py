"""What the `kwargs_handlers` change. Those of their settings that only tune torch's reducer have no effect."""

from dataclasses import replace
from typing import Any

from paceline.compat._lacking import refuse
from paceline.compat.utils import dataclasses as kinds
from paceline.config.errors import InvalidValueError
from paceline.config.settings import Config
from paceline.precision.autocast import Precision
from paceline.training.engine import Engine

_ATTRIBUTES = {
    "ddp_handler": kinds.DistributedDataParallelKwargs,
    "scaler_handler": kinds.GradScalerKwargs,
    "init_handler": kinds.InitProcessGroupKwargs,
    "autocast_handler": kinds.AutocastKwargs,
    "profile_handler": kinds.ProfileKwargs,
    "ao_recipe_handler": kinds.AORecipeKwargs,
    "te_recipe_handler": kinds.TERecipeKwargs,
}
_COMPRESSIONS = {"no": "no", "bf16": "bf16", "fp16": "bf16", "power_sgd": "powersgd", "batched_power_sgd": "powersgd"}


def by_attribute(handlers: list[Any]) -> dict[str, Any]:
    found = dict.fromkeys(_ATTRIBUTES)
    for handler in handlers:
        name = next((name for name, kind in _ATTRIBUTES.items() if isinstance(handler, kind)), None)
        if name is None or found[name]:
            raise InvalidValueError(f"kwargs_handlers takes one handler of each kind, and cannot take {handler!r}.")
        found[name] = handler
    return found


def configured(config: Config, handlers: dict[str, Any]) -> Config:
    if (recipe := handlers["ao_recipe_handler"]) and (recipe.config or recipe.module_filter_func):
        refuse("AORecipeKwargs", "an fp8 recipe of its own")
    if (ddp := handlers["ddp_handler"]) and (method := _COMPRESSIONS[str(ddp.comm_hook)]) != "no":
        rank = ddp.comm_state_option.get("matrix_approximation_rank", 1)
        return replace(config, gradient_compression=method, powersgd_rank=rank)
    return config


def tune(engine: Engine, precision: Precision, handlers: dict[str, Any]) -> None:
    if autocast := handlers["autocast_handler"]:
        precision.options |= autocast.to_kwargs()
    if (given := handlers["scaler_handler"]) and (scaler := engine.scaler):
        scaler.scale, scaler.growth_interval = given.init_scale, given.growth_interval
        scaler.growth_factor, scaler.backoff_factor = given.growth_factor, given.backoff_factor
        engine.scaler = scaler if given.enabled else None
