"""The learning-rate scheduler that `prepare` returns."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.optim.lr_scheduler import ReduceLROnPlateau

from paceline.training.engine import Engine
from paceline.training.optimizer import Stepper, stepper_of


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
            tick(self.scheduler, self._engine, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        if name == "scheduler":
            raise AttributeError(name)
        return getattr(self.scheduler, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.scheduler, name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ((self.scheduler,), 0)  # a copy or a pickle is the plain scheduler


class TickCounter:
    """For a schedule that counts each process's batches. One that counts epochs or watches a metric ticks once."""

    def __init__(self) -> None:
        self._updates = 0

    def count(self, scheduler: Any, stepper: Stepper | None, processes: int) -> int:
        if stepper and stepper.is_waiting:
            return 0
        if isinstance(scheduler, ReduceLROnPlateau) or (stepper and self._ends_epoch(stepper)):
            return 1
        if hasattr(scheduler, "total_steps"):  # it raises past its end, which padded tails may reach
            return int(max(min(processes, scheduler.total_steps - scheduler.last_epoch), 0))
        return processes

    def _ends_epoch(self, stepper: Stepper) -> bool:
        updates, self._updates = stepper.updates - self._updates, stepper.updates
        if stepper.loops and not any(loop.is_open for loop in stepper.loops):
            return True
        return updates > 1 and all(loop.at_last_batch for loop in stepper.loops)


def tick(scheduler: Any, engine: Engine | None, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """A metric is averaged over the processes first."""

    def agreed(argument: Any) -> Any:
        is_metric = isinstance(argument, float | Tensor) or getattr(argument, "dtype", None) is not None
        return engine.means.mean(argument) if is_metric and engine else argument

    scheduler.step(*map(agreed, args), **{name: agreed(value) for name, value in kwargs.items()})
