"""The scheduler that `prepare` returns."""

from typing import Any

from paceline.compat.state import GradientState, PartialState
from paceline.training.optimizer import stepper_of
from paceline.training.scheduler import TickCounter, tick


class AcceleratedScheduler:
    """One step ticks it for each process's batch. Every other attribute is that of `scheduler`."""

    def __init__(
        self, scheduler: Any, optimizers: Any, step_with_optimizer: bool = True, split_batches: bool = False
    ) -> None:
        self.scheduler, self.step_with_optimizer, self.split_batches = scheduler, step_with_optimizer, split_batches
        self.optimizers = list(optimizers) if isinstance(optimizers, list | tuple) else [optimizers]
        self._counter = TickCounter()

    def __getattr__(self, name: str) -> Any:
        if name == "scheduler" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.scheduler, name)

    def step(self, *args: Any, **kwargs: Any) -> None:
        own = (self.scheduler.optimizer, *self.optimizers)
        stepper = next(filter(None, (stepper_of(getattr(each, "optimizer", each)) for each in own)), None)
        ticks, state = 1, PartialState()
        if self.step_with_optimizer and (stepper or GradientState().sync_gradients):
            ticks = self._counter.count(self.scheduler, stepper, 1 if self.split_batches else state.num_processes)
        elif self.step_with_optimizer:
            ticks = 0
        for _ in range(ticks):
            tick(self.scheduler, stepper.engine if stepper else None, args, kwargs)

    def get_last_lr(self) -> Any:
        return self.scheduler.get_last_lr()

    def get_lr(self) -> Any:
        return self.scheduler.get_lr()

    def print_lr(self, *args: Any, **kwargs: Any) -> Any:
        return self.scheduler.print_lr(*args, **kwargs)

    def state_dict(self) -> Any:
        return self.scheduler.state_dict()

    def load_state_dict(self, state_dict: Any) -> None:
        self.scheduler.load_state_dict(state_dict)
