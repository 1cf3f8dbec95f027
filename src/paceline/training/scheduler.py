"""The learning-rate scheduler that `prepare` returns."""

import operator
from typing import Any

from torch import Tensor

from paceline.training.engine import Engine
from paceline.training.optimizer import stepper_of


class PreparedScheduler:
    """Ticks only when its optimizer has stepped. Every other attribute is that of the original."""

    scheduler: Any
    _engine: Engine

    def __init__(self, scheduler: Any, engine: Engine) -> None:
        self.__dict__.update(scheduler=scheduler, _engine=engine)

    def step(self, *args: Any, **kwargs: Any) -> None:
        stepper = stepper_of(self.scheduler.optimizer)
        self._engine.loops.note_moving_on()
        if stepper is None or not stepper.is_waiting:
            self.scheduler.step(*map(self._agreed, args), **{name: self._agreed(v) for name, v in kwargs.items()})

    def _agreed(self, argument: Any) -> Any:
        is_metric = isinstance(argument, float | Tensor) or getattr(argument, "dtype", None) is not None
        return self._engine.means.mean(argument) if is_metric else argument

    def __getattr__(self, name: str) -> Any:
        if name == "scheduler":
            raise AttributeError(name)
        return getattr(self.scheduler, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.scheduler, name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ((self.scheduler,), 0)  # a copy or a pickle is the plain scheduler
