"""Training as Accelerate defines it: a loss is divided by the window, and gradients are averaged over the processes."""

import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from paceline.config import internals
from paceline.config.errors import PacelineError
from paceline.config.settings import Config
from paceline.data.loops import Loops
from paceline.parallel import averaging
from paceline.runtime.layout import Layout
from paceline.tensors import sharded
from paceline.training.engine import Engine
from paceline.training.shards import rebind
from paceline.training.weighting import SUMS
from paceline.zero.running import Zero


class UnweightedEngine(Engine):
    """Only the parameters of prepared models are averaged. Any others may differ between processes by design."""

    def __init__(self, layout: Layout, loops: Loops, config: Config, zero: Zero | None) -> None:
        super().__init__(layout, loops, config, zero)
        self.audit.is_fatal = False
        self.sums = 0
        """How often the gradients have been averaged: the same on all processes."""
        self.plain_backward = -1
        self.has_run_wrapper = False
        """Whether a model has run with gradients, and through its wrapper, since the last average."""
        self._holds_window = False
        self._put_off_clearing: list[Callable[[], None]] = []
        self._has_run_out: bool | None = None
        self._active: list[int] = []
        if not (self.scaler or zero):
            self.gradients.listener.on_gradient = partial(_note_plain_gradient, weakref.ref(self))

    def add_loss(self, loss: Tensor, options: dict[str, Any]) -> None:
        call, window, gradients = self.begin_backward(), self.window, self.gradients

        def differentiate(scale: float) -> None:
            (loss if scale == 1 else loss * scale).backward(**options)

        if self.zero:
            self.zero.backward(lambda scale: gradients.reached_by(partial(differentiate, scale)), gradients.parameters)
            return
        for clear in self._put_off_clearing if call else ():
            clear()
        self._put_off_clearing.clear()
        if self._holds_apart:
            self.ledger.notice_changes()
            if not window.is_closing:
                with gradients.apart() as fresh, self.scaling() as scale:
                    differentiate(scale)
                self.ledger.add_pending((call, SUMS), 1.0, fresh)
                self.ledger.remember_shown()
                return
            self.ledger.hold()
            self.ledger.merge_call(call)
        with self.scaling() as scale:
            with gradients.collecting(send_early=self._syncs and not self.is_local and self._has_run_out is None):
                differentiate(scale)
            if gradients.has_local or gradients.sharded or window.has_several:  # or it may be this process's alone
                self._sum_or_put_off()
        self.ledger.remember_shown()

    def end_plain_backward(self) -> None:
        """As under DistributedDataParallel, one through an unwrapped model involves no other process."""
        is_wrapped = self.team.size > 1 and not self.layout.degrees.splits_model
        with torch.no_grad(), self.no_sync(self._is_syncing and (self.has_run_wrapper or not is_wrapped)):
            self._sum_or_put_off()

    def zero_grad(self, parameters: Iterable[Tensor], clear: Callable[[], None]) -> None:
        """Never drops what earlier micro-batches of the window have added."""
        window = self.window
        if self.zero:
            return  # it clears them as it steps
        if not self._holds_apart:
            if not (self._holds_window and window.has_several):
                clear()
        elif window.is_closing or not window.calls or window.stepped.issuperset(self.gradients.numbers(parameters)):
            clear()
        else:  # only another backward shows that these are a by-product, as in a GAN
            self._put_off_clearing.append(clear)

    def guard_zero_grad(self, model: nn.Module) -> None:
        if not self.zero:
            vars(model)["zero_grad"] = _GuardedZeroGrad(model, self)

    def pending_gradients(self) -> dict[int, Tensor]:
        """This process's part of what an unfinished window has added up."""
        self.ledger.notice_changes()
        found = {}
        for number, parameter in enumerate(() if self.window.is_closing else self.gradients.parameters):
            held, pending = self.ledger.parts(number)
            pending = pending if self.window.is_inside and number not in self.window.stepped else []
            parts = [gradient for *_, gradient in held + pending] or [parameter.grad] * (parameter.grad is not None)
            if parts:
                found[number] = sharded.local(sum(parts[1:], parts[0]))
        return found

    def resume_window(self, position: int, gradients: dict[int, Tensor]) -> None:
        self.window.position, self.window.is_closing, self._holds_window = position, False, True
        for number, part in gradients.items():
            parameter = self.gradients.parameters[number]
            gradient = sharded.spread_like(parameter, part) if number in self.gradients.sharded else part
            if len(self.optimizers) > 1:
                self.ledger.add_held(number, (0, SUMS), 1.0, gradient.to(parameter.device))
            else:
                self.gradients.add_local(number, gradient.to(parameter.device))
        self.has_put_off_sum = True

    @contextmanager
    def joining(self, schedulers: Sequence[Any]) -> Iterator[None]:
        """A process that runs out of batches adds zeros until all have, and then takes over the last one's state."""
        if self.zero or self.layout.degrees.splits_model:
            raise PacelineError("join_uneven_inputs cannot be combined with DeepSpeed or a split model.")
        self._has_run_out, self.audit.is_on, self._active = False, False, list(range(self.team.size))
        try:
            yield
            self._has_run_out, last = True, self._active
            self.gradients.clear()
            while self._active and self.team.size > 1:
                last = self._active
                self._sum("the end of backward")
                self.gradients.clear()
            if len(last) < self.team.size:
                averaging.take_over(self.team, last[0], self.gradients.parameters, [*self.optimizers, *schedulers])
        finally:
            self._has_run_out, self.audit.is_on = None, True

    def set_accumulation_steps(self, steps: int) -> None:
        self.window.steps = steps

    def finalise(self, call: str, parameters: Iterable[Tensor], always: bool = False) -> None:
        """A process may clip or step alone, if nothing is left to average."""
        self._holds_window = False
        if self._holds_apart or (self.has_put_off_sum and not self.zero):
            super().finalise(call, parameters)

    def note_step(self) -> None:
        """The copies are compared where the processes are sure to be together: as they average."""

    def adopt_optimizer_parameters(self) -> None:
        if self.has_new_groups():
            for optimizer in self.optimizers:
                rebind(optimizer)
            self.optimized.update(self.gradients.numbers(self.optimizer_parameters()))

    def scaling(self) -> AbstractContextManager[float]:
        if self.scaler is None:
            return nullcontext(1.0)
        return self.scaler.scaling([*self.gradients.parameters, *self.gradients.unknown(self.optimizer_parameters())])

    @property
    def _holds_apart(self) -> bool:
        """With several optimizers, one's loss may reach another's parameters. That costs a copy of the gradients."""
        return self.window.is_inside and self.window.has_several and len(self.optimizers) > 1

    @property
    def _syncs(self) -> bool:
        return self._is_syncing and self.window.is_closing

    def _sum_or_put_off(self) -> None:
        self._holds_window = not self.window.is_closing
        if self._syncs:
            self._sum("the end of backward")
        else:
            self.has_put_off_sum = True

    def _sum(self, call: str) -> None:
        if self.gradients.parameters:
            if self._has_run_out is not None:
                self._active = [
                    rank for rank, done in enumerate(self.team.exchange(call, self._has_run_out)) if not done
                ]
            super()._sum(call)
            self.sums, self.has_run_wrapper = self.sums + 1, False
            self.audit.tick()

    def _learning_rates(self) -> list[float]:
        return super()._learning_rates() if self._has_run_out is None else []


class _GuardedZeroGrad:
    """Stands in for `model.zero_grad`. A copy or a pickle of the model gets the plain method back."""

    def __init__(self, model: nn.Module, engine: UnweightedEngine) -> None:
        self._model, self._engine = model, engine

    def __call__(self, set_to_none: bool = True) -> None:
        model, window = self._model, self._engine.window
        clear = partial(type(model).zero_grad, model, set_to_none)
        device = self._engine.layout.device
        sums = (sharded.local(each.grad).sum().to(device) for each in model.parameters() if each.grad is not None)
        if not window.is_closing and not torch.stack([torch.zeros((), device=device), *sums]).isfinite().all():
            clear()  # the script is getting rid of a bad batch
        else:
            self._engine.zero_grad(model.parameters(), clear)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self._model, "zero_grad")


def _note_plain_gradient(reference: "weakref.ref[UnweightedEngine]", number: int) -> None:
    """`loss.backward()` averages too, as under DistributedDataParallel."""
    if (engine := reference()) is not None:
        engine.gradients.note_gradient(number)
        if engine.plain_backward != (task := internals.backward_number()):
            engine.plain_backward = task
            internals.after_backward(engine.end_plain_backward)
