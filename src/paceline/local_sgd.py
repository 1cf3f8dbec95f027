"""Training with few synchronisations, for slow links."""

from typing import Self

from torch import nn

from paceline.accelerator import Accelerator
from paceline.config import kinds
from paceline.config.errors import PacelineError


class LocalSGD:
    """In this context each process steps on its own gradient, and `step` averages the weights now and then.

    That gives up the one-process result. It applies to all that the accelerator has prepared, `model` included.
    """

    def __init__(self, accelerator: Accelerator, model: nn.Module, local_sgd_steps: int, enabled: bool = True) -> None:
        self._period = kinds.COUNT.read(local_sgd_steps, "local_sgd_steps")
        self._engine, self._steps = accelerator._engine, 0
        self._is_enabled = enabled and accelerator.num_processes > 1
        if enabled and self._engine.gradients.unknown(model.parameters()):
            raise PacelineError("LocalSGD needs a prepared model. Pass it to prepare first.")

    def __enter__(self) -> Self:
        if self._is_enabled:
            self._engine.set_local(True)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if self._is_enabled and kind is None:  # after an error the others may be anywhere
            self._engine.reunite()
            self._engine.set_local(False)
        elif self._is_enabled:  # a script that trains on is told that the copies differ
            self._engine.switch_to_local(False)
            self._engine.audit.check_soon()

    def step(self) -> None:
        """Call it after each batch."""
        self._steps += 1
        if self._is_enabled and self._steps % self._period == 0:
            self._engine.reunite(with_optimizers=False)
