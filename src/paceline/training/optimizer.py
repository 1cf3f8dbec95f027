"""What `step` does on a prepared optimizer. The optimizer keeps its identity and class."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from types import MethodType
from typing import Any

from torch.optim import Optimizer

from paceline.config import internals
from paceline.config.clock import clock
from paceline.config.errors import PacelineError
from paceline.data.loops import Loop
from paceline.tensors.optimizers import is_torchs_own, parameters_of
from paceline.training.clipping import total_norm
from paceline.training.engine import Engine
from paceline.training.shards import on_local_parts
from paceline.tuning.fused import fusing

_ATTRIBUTE = "_paceline_stepper"


class Stepper:
    def __init__(self, optimizer: Optimizer, engine: Engine, tune: bool) -> None:
        earlier = stepper_of(optimizer)
        self.was_skipped = False
        """Whether the last step was left out because fp16 gradients overflowed."""
        self.engine, self.updates = engine, 0
        self.loops: list[Loop] = []
        """Those that were running at the last step."""
        self._optimizer, self._tune = optimizer, tune
        self._plain_step: Callable[..., Any] = optimizer.step if earlier is None else earlier._plain_step
        setattr(optimizer, _ATTRIBUTE, self)
        if earlier is None:
            optimizer.step = MethodType(_forwarder(self._plain_step), optimizer)  # type: ignore[method-assign]

    @property
    def is_waiting(self) -> bool:
        """Whether the latest batch made no update. After its loop has ended, that is no longer of note."""
        window = self.engine.window
        loops = self.loops if window.is_closing else window.loops
        return (self.was_skipped or not window.is_closing) and (not loops or any(loop.is_open for loop in loops))

    def step(self, *args: Any, **kwargs: Any) -> Any:
        if args and callable(args[0]):
            args = (self._with_global_loss(args[0]), *args[1:])
        elif kwargs.get("closure") is not None:
            kwargs["closure"] = self._with_global_loss(kwargs["closure"])
        has_closure = any(map(callable, (*args, *kwargs.values())))
        clock.counts["steps"] += self.engine.window.is_closing and self._optimizer in self.engine.optimizers[:1]
        with nullcontext() if has_closure else clock.optimizer:
            return self._step(has_closure, args, kwargs)

    def _step(self, has_closure: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        engine, optimizer = self.engine, self._optimizer
        parameters = parameters_of(optimizer)
        self.was_skipped = False
        engine.note_training()
        if not engine.window.is_closing:
            engine.put_off_step(parameters)
            return None
        self.loops = engine.loops.running()
        if engine.zero_window:
            engine.finalise("optimizer.step()", parameters, always=True)
            self.was_skipped = not engine.zero_window.step()
            self.updates += not self.was_skipped
            internals.mark_as_stepped(optimizer)
            engine.note_step()
            return None
        engine.adopt_optimizer_parameters()
        engine.finalise("optimizer.step()", parameters, always=True)
        engine.leftovers.note_step(parameters)
        if engine.scaler is not None:
            self.was_skipped = not total_norm(engine, parameters).isfinite()
            engine.scaler.update(self.was_skipped)
            if self.was_skipped:
                return None
        is_local = engine.gradients.sharded and not has_closure
        with on_local_parts(optimizer) if is_local else nullcontext(), self._conditions(has_closure):
            result = self._plain_step(*args, **kwargs)
        self.updates += 1
        engine.note_step()
        return result

    def _conditions(self, has_closure: bool) -> AbstractContextManager[None]:
        if has_closure:  # the gradients are yet to be made, by a forward with draws of its own
            return nullcontext()
        if not is_torchs_own(self._optimizer):
            return self.engine.world.streams.shared()  # it may add noise, or round at random
        return fusing(self._optimizer) if self._tune else nullcontext()

    def _with_global_loss(self, closure: Callable[[], Any]) -> Callable[[], Any]:
        """An optimizer such as L-BFGS decides by the closure's loss, which must be the same everywhere."""
        engine = self.engine
        if engine.window.has_several or engine.scaler or engine.zero:
            raise PacelineError("step(closure) cannot be combined with gradient accumulation, fp16 or DeepSpeed.")

        def global_loss() -> Any:
            loss = closure()
            return loss if engine.team.size == 1 else engine.means.mean(loss)

        return global_loss


def stepper_of(optimizer: Any) -> Stepper | None:
    stepper: Stepper | None = getattr(optimizer, "__dict__", {}).get(_ATTRIBUTE)
    return stepper


def _forwarder(plain_step: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(getattr(plain_step, "__func__", plain_step))  # keeps the marks that schedulers look for
    def step(optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        return getattr(optimizer, _ATTRIBUTE).step(*args, **kwargs)

    return step
