"""From Accelerate's plugins and variables to one `Config`."""

from dataclasses import replace
from typing import Any, NamedTuple

from paceline.compat._lacking import refuse
from paceline.compat._variables import switch, variable
from paceline.compat.parallelism_config import ParallelismConfig
from paceline.compat.utils.deepspeed_plugin import DeepSpeedPlugin
from paceline.compat.utils.fsdp_plugin import FullyShardedDataParallelPlugin
from paceline.config import settings
from paceline.config.conventions import ACCELERATES
from paceline.config.errors import InvalidValueError, PacelineError
from paceline.config.parallelism import Degrees
from paceline.config.settings import SETTINGS, Config

_OF_DEEPSPEED = (
    "zero_stage",
    "offload_optimizer_device",
    "offload_param_device",
    "gradient_clipping",
    "deepspeed_config_file",
)


class Plugins(NamedTuple):
    deepspeed: Any
    """One, or several by name."""
    fsdp: Any
    parallelism: Any
    dynamo: Any


def configure(precision: str | None, given: Plugins) -> tuple[Config, Plugins]:
    """Also returns the plugins, with those that the launcher or the environment asks for."""
    launched = settings.resolve({})
    if launched.pipeline > 1:
        raise PacelineError(f"{launched.sources['pipeline']} asks for a pipeline, which needs paceline.Accelerator.")
    plugins = _completed(given, launched)
    arguments: dict[str, Any] = {"mixed_precision": precision or variable("ACCELERATE_MIXED_PRECISION")}
    options = plugins.dynamo.to_kwargs()
    if (backend := options.pop("backend", None)) and not options.pop("disable", False):
        arguments["compile"] = backend
    if plugins.fsdp:
        arguments |= plugins.fsdp.settings(launched, arguments["mixed_precision"] or launched.mixed_precision)
    if plugins.parallelism:
        arguments |= _degrees(plugins.parallelism)
    if (zero := selected(plugins.deepspeed)) and zero.precision and arguments["mixed_precision"] in (None, "no"):
        arguments["mixed_precision"] = zero.precision
    try:
        config = replace(settings.resolve(arguments), conventions=ACCELERATES, compile_options=options)
    except PacelineError as error:
        raise InvalidValueError(str(error)) from None
    if zero:  # its JSON has all of these now
        sources = {name: source for name, source in config.sources.items() if name not in _OF_DEEPSPEED}
        defaults: Any = {name: SETTINGS[name].default for name in _OF_DEEPSPEED}
        config = replace(config, **defaults, sources=sources)
        zero.set_mixed_precision(config.mixed_precision)
        zero.select(_from_accelerator_state=True)
    return config, plugins


def selected(plugins: Any) -> Any:
    if not isinstance(plugins, dict):
        return plugins
    return next((each for each in plugins.values() if each.selected), next(iter(plugins.values())))


def parallelism_of(degrees: Degrees) -> ParallelismConfig | None:
    """For a layout from the launcher that FSDP alone does not describe."""
    if degrees.tensor == degrees.context == 1:
        return None
    return ParallelismConfig(degrees.replicate, degrees.shard, degrees.tensor, degrees.context)


def _completed(given: Plugins, launched: Config) -> Plugins:
    deepspeed, fsdp, parallelism, _ = given
    if not fsdp and (switch("ACCELERATE_USE_DEEPSPEED") or launched.zero_stage or launched.deepspeed_config_file):
        deepspeed = deepspeed or DeepSpeedPlugin()
    if switch("ACCELERATE_USE_PARALLELISM_CONFIG"):
        parallelism = parallelism or ParallelismConfig()
    splits = launched.shard != 1 or launched.context > 1 or launched.tensor > 1
    if not deepspeed and (splits or switch("ACCELERATE_USE_FSDP")):
        fsdp = fsdp or FullyShardedDataParallelPlugin()
    if deepspeed and fsdp:
        raise InvalidValueError("There is a plugin for DeepSpeed and one for FSDP. Choose one.")
    return given._replace(deepspeed=deepspeed, fsdp=fsdp, parallelism=parallelism)


def _degrees(parallelism: ParallelismConfig) -> dict[str, Any]:
    if parallelism.sp_enabled:
        refuse("sp_size", "DeepSpeed's sequence parallelism")
    return {
        "replicate": parallelism.dp_replicate_size if parallelism.dp_replicate_enabled else None,
        "shard": parallelism.dp_shard_size,
        "tensor": parallelism.tp_size,
        "context": parallelism.cp_size,
    }
