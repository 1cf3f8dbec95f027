"""The optimizer that `prepare` returns."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch.optim import Optimizer

from paceline.compat.state import GradientState
from paceline.compat.utils.operations import send_to_device
from paceline.tensors.optimizers import parameters_of
from paceline.training.optimizer import stepper_of


def _of_optimizer(name: str) -> Any:
    return property(lambda self: getattr(self.optimizer, name), lambda self, new: setattr(self.optimizer, name, new))


class AcceleratedOptimizer(Optimizer):
    """A view of `optimizer`, whose own `step` waits for the window's end once it has been prepared."""

    state, param_groups, defaults = map(_of_optimizer, ("state", "param_groups", "defaults"))

    def __init__(self, optimizer: Optimizer, device_placement: bool = True, scaler: Any = None) -> None:
        self.optimizer, self.device_placement, self.scaler = optimizer, device_placement, scaler

    def __getattr__(self, name: str) -> Any:
        if name == "optimizer" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.optimizer, name)

    def __getstate__(self) -> dict[str, Any]:
        return {"optimizer": self.optimizer, "device_placement": self.device_placement, "scaler": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    @property
    def gradient_state(self) -> GradientState:
        return GradientState()

    @property
    def step_was_skipped(self) -> bool:
        return bool((stepper := stepper_of(self.optimizer)) and stepper.was_skipped)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.optimizer.add_param_group(param_group)

    def state_dict(self) -> dict[str, Any]:
        return self.optimizer.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state_dict)

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        clear = partial(self.optimizer.zero_grad, **{} if set_to_none is None else {"set_to_none": set_to_none})
        if stepper := stepper_of(self.optimizer):
            stepper.engine.zero_grad(parameters_of(self.optimizer), clear)  # type: ignore[attr-defined]
        elif self.gradient_state.sync_gradients:
            clear()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        if stepper_of(self.optimizer) or self.gradient_state.sync_gradients:
            return self.optimizer.step() if closure is None else self.optimizer.step(closure)
        return None

    def train(self) -> None:
        """For schedule-free optimizers, as is `eval`."""
        getattr(self.optimizer, "train", lambda: None)()

    def eval(self) -> None:
        getattr(self.optimizer, "eval", lambda: None)()


def move_to_device(state: Any, device: Any) -> Any:
    return send_to_device(state, device)
