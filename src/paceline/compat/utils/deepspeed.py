"""What stands for an optimizer or a scheduler under DeepSpeed."""

from collections.abc import Callable
from typing import Any

import torch

from paceline.compat.optimizer import AcceleratedOptimizer
from paceline.compat.scheduler import AcceleratedScheduler
from paceline.compat.utils.deepspeed_plugin import HfDeepSpeedConfig
from paceline.config.deepspeed import without_auto
from paceline.config.errors import InvalidValueError

_OPTIMIZERS = {
    "adam": torch.optim.AdamW,
    "adamw": torch.optim.AdamW,
    "sgd": torch.optim.SGD,
    "adagrad": torch.optim.Adagrad,
}


class DummyOptim:
    """`prepare` replaces it with the optimizer that DeepSpeed's JSON describes."""

    def __init__(self, params: Any, lr: float = 0.001, weight_decay: float = 0, **kwargs: Any) -> None:
        self.params, self.lr, self.weight_decay, self.kwargs = params, lr, weight_decay, kwargs

    def fillings(self) -> dict[str, Any]:
        values = {"lr": self.lr, "weight_decay": self.weight_decay} | self.kwargs
        return {f"optimizer.params.{name}": value for name, value in values.items()}

    def build(self, content: dict[str, Any]) -> torch.optim.Optimizer:
        section = content.get("optimizer", {})
        name, options = str(section.get("type")).lower(), without_auto({"weight_decay": 0} | section.get("params", {}))
        if name not in _OPTIMIZERS:
            raise InvalidValueError(f"A DummyOptim needs an optimizer in DeepSpeed's JSON: one of {list(_OPTIMIZERS)}.")
        options.pop("torch_adam", None)
        decouples = options.pop("adam_w_mode", True)  # as DeepSpeed's Adam does by default
        options |= {"betas": tuple(options["betas"])} if "betas" in options else {}
        kind: Any = torch.optim.Adam if name == "adam" and not decouples else _OPTIMIZERS[name]
        return kind(self.params, **options)  # type: ignore[no-any-return]


class DummyScheduler:
    """`prepare` replaces it with the JSON's scheduler, or with what `lr_scheduler_callable` makes."""

    def __init__(
        self,
        optimizer: Any,
        total_num_steps: int | None = None,
        warmup_num_steps: int = 0,
        lr_scheduler_callable: Callable[[Any], Any] | None = None,
        **kwargs: Any,
    ) -> None:
        self.optimizer, self.total_num_steps, self.warmup_num_steps = optimizer, total_num_steps, warmup_num_steps
        self.lr_scheduler_callable, self.kwargs = lr_scheduler_callable, kwargs

    def fillings(self) -> dict[str, Any]:
        values = {"total_num_steps": self.total_num_steps, "warmup_num_steps": self.warmup_num_steps} | self.kwargs
        return {f"scheduler.params.{name}": value for name, value in values.items()}


class DeepSpeedOptimizerWrapper(AcceleratedOptimizer):
    def __init__(self, optimizer: Any) -> None:
        super().__init__(optimizer, device_placement=False)


class DeepSpeedSchedulerWrapper(AcceleratedScheduler):
    def __init__(self, scheduler: Any, optimizers: Any) -> None:
        super().__init__(scheduler, optimizers)

    def step(self) -> None:
        """It ticks with each update by itself."""


def get_active_deepspeed_plugin(state: Any) -> Any:
    if state.deepspeed_plugin is None:
        raise InvalidValueError("DeepSpeed is off, so there is no plugin for it.")
    return state.deepspeed_plugin
