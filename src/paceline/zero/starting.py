"""Handing a model and its optimizer to DeepSpeed."""

import warnings
from collections import defaultdict
from collections.abc import Mapping
from importlib import import_module
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from paceline.config import environment, internals
from paceline.config.deepspeed import AUTO, for_engine, without_auto
from paceline.config.errors import PacelineError
from paceline.config.settings import Config
from paceline.runtime.layout import Layout
from paceline.runtime.world import World
from paceline.tensors.optimizers import ELEMENTWISE
from paceline.tuning.fused import fusing
from paceline.zero import private

_ITS_OWN = ("DeepSpeedCPUAdam", "FusedAdam", "DeepSpeedCPULion", "FusedLion", "DeepSpeedCPUAdagrad")


def check_settings(config: Config, layout: Layout) -> None:
    clashes = {
        "a Parallelism that splits the model": layout.degrees.splits_model,
        "fp8": config.mixed_precision == "fp8",
        "gradient_compression": config.gradient_compression != "no",
        "compile at stage 3": config.compile and config.zero_stage == 3,
    }
    for name in filter(clashes.get, clashes):
        raise PacelineError(f"DeepSpeed cannot be combined with {name}.")


def check_optimizer(optimizer: Optimizer, model: nn.Module | None, section: Mapping[str, Any]) -> None:
    """`section` is the JSON's. The script's optimizer is the one that runs, so that may only describe it."""
    kind = type(optimizer).__name__
    if type(optimizer) not in ELEMENTWISE and kind not in _ITS_OWN:
        raise PacelineError(
            f"DeepSpeed steps slices of flattened weights, which may change what {kind} does. Use one of torch's "
            "element-wise optimizers, or Parallelism(shard='all')."
        )
    if model is None:
        raise PacelineError("For DeepSpeed, the optimizer's parameters must all be in one model, prepared with it.")
    for name, parameter in model.named_parameters():
        if parameter.dtype == torch.float64 or parameter.is_meta:
            raise PacelineError(f"DeepSpeed needs weights of at most fp32, but {name} is {parameter.dtype}.")
    named, given = str(section.get("type", kind)), without_auto(section.get("params", {}))
    decouples = given.pop("adam_w_mode", True) or named.lower() == "adamw"  # DeepSpeed's Adam does by default
    own_decouples = optimizer.defaults.get("decoupled_weight_decay", decouples)
    decays_otherwise = section and optimizer.defaults.get("weight_decay") and decouples != own_decouples
    if _family(named) != _family(kind) or decays_otherwise:
        named += " with decoupled weight decay" * (named.lower() == "adam" and decouples)
        raise PacelineError(f"DeepSpeed's JSON has the optimizer {named}, but the script has {kind}.")
    given.pop("torch_adam", None)
    for key, value in given.items():
        own = optimizer.defaults.get(key)
        if (list(own) if isinstance(own, tuple) else own) != value:
            raise PacelineError(
                f"DeepSpeed's JSON has {key} {value}, but the script's optimizer {own}. Write \"auto\"."
            )


def _family(name: str) -> str:
    return name.lower().removeprefix("deepspeedcpu").removeprefix("fused").removesuffix("w")


def twin_of(optimizer: Optimizer, tune: bool) -> Optimizer:
    """DeepSpeed puts flat slices into the optimizer that it gets. The script's keeps its parameters and its groups."""
    twin = object.__new__(type(optimizer))
    vars(twin).update({name: value for name, value in vars(optimizer).items() if name != "step"})
    internals.forget_state_dict_hooks(twin)
    groups = (group | {"params": [p for p in group["params"] if p.requires_grad]} for group in optimizer.param_groups)
    twin.state, twin.param_groups = defaultdict(dict), [group for group in groups if group["params"]]

    def step() -> None:
        with fusing(twin):
            type(twin).step(twin)

    if tune and type(twin) in ELEMENTWISE:
        vars(twin)["step"] = step
    return twin


def connect(world: World, device: torch.device) -> Any:
    """DeepSpeed's package, set up for this job."""
    variables = {"DS_ACCELERATOR": device.type, "LOCAL_RANK": str(device.index or 0)}
    world.cleanup.enter_context(environment.patched(variables))
    deepspeed = import_module("deepspeed")
    private.spare_deepspeed_its_shared_memory()
    world.cleanup.callback(private.forget_deepspeed_job, nn.functional.linear)
    # It calls these by their earlier names, and torch would say so at every call.
    warnings.filterwarnings("ignore", "`torch.distributed.(all_gather_into|reduce_scatter)_tensor`", FutureWarning)
    deepspeed.init_distributed()
    return deepspeed


def start_engine(model: nn.Module, twin: Optimizer, content: Mapping[str, Any], config: Config, layout: Layout) -> Any:
    deepspeed, settings = connect(layout.world, layout.device), getattr(model, "config", None)
    width = getattr(settings, "hidden_size", None) or max(getattr(settings, "hidden_sizes", None) or [0])
    filled = for_engine(content, config, width, sum(internals.whole_shape(each).numel() for each in model.parameters()))
    try:
        with environment.patched({"OMPI_COMM_WORLD_LOCAL_RANK": str(layout.device.index or 0)}):  # it compares them
            return deepspeed.initialize(model=model, optimizer=twin, config=filled)[0]
    except (AssertionError, ValueError, TypeError) as error:
        raise PacelineError(f"DeepSpeed refused its settings: {error}") from error


def scheduler_for(optimizer: Optimizer, section: Mapping[str, Any]) -> Any:
    """The JSON's scheduler, on the script's optimizer."""
    schedules = import_module("deepspeed.runtime.lr_schedules")
    if section.get("type") not in schedules.VALID_LR_SCHEDULES:
        raise PacelineError(f"The scheduler in DeepSpeed's JSON must be one of {schedules.VALID_LR_SCHEDULES}.")
    given = section.get("params", {})
    known = {"warmup_min_lr": 0, "warmup_max_lr": [group["lr"] for group in optimizer.param_groups]}
    options = {key: known.get(key, AUTO) if value == AUTO else value for key, value in given.items()}
    for key in (key for key, value in options.items() if value == AUTO):
        raise PacelineError(f'{key} is "auto" in DeepSpeed\'s JSON, but only the script knows it. Write the number.')
    try:
        return getattr(schedules, section["type"])(optimizer, **options)
    except (TypeError, ValueError) as error:
        raise PacelineError(f"DeepSpeed refused the scheduler in its JSON: {error}") from error
