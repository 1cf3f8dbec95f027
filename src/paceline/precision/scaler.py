"""Loss scaling for fp16.

It follows `torch.amp.GradScaler`'s schedule, but gradients are unscaled as each backward ends. So `.grad` always
holds true values, and any mix of backward calls, optimizers and clipping is right with no bookkeeping.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from paceline.config import internals
from paceline.tensors.sharded import local

_SMALLEST, _LARGEST = 2.0**-24, 2.0**64


class LossScaler:
    def __init__(self) -> None:
        self.scale, self.growth_factor, self.backoff_factor, self.growth_interval = 2.0**16, 2.0, 0.5, 2000
        self._good_steps = 0
        self._judged = True
        self._backed_off = False

    def get_scale(self) -> float:
        return self.scale

    def state_dict(self) -> dict[str, Any]:
        return {"scale": self.scale, "good_steps": self._good_steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.scale, self._good_steps = state["scale"], state["good_steps"]

    @contextmanager
    def scaling(self, parameters: Sequence[Tensor]) -> Iterator[float]:
        """Around a backward of the loss times the yielded scale. Powers of two leave earlier gradients exact."""
        self._judged = self._backed_off = False
        internals.scale_each(_gradients(parameters), self.scale)
        try:
            yield self.scale
        finally:
            internals.scale_each(_gradients(parameters), 1 / self.scale)

    def update(self, overflowed: bool) -> None:
        """Adjust the scale after a step: once for each backward, however many optimizers it fed."""
        if overflowed and not self._backed_off:
            self.scale, self._good_steps, self._backed_off = max(self.scale * self.backoff_factor, _SMALLEST), 0, True
        elif not self._judged:
            self._good_steps += 1
            if self._good_steps >= self.growth_interval:
                self.scale, self._good_steps = min(self.scale * self.growth_factor, _LARGEST), 0
        self._judged = True


def _gradients(parameters: Sequence[Tensor]) -> list[Tensor]:
    return [local(parameter.grad).detach() for parameter in parameters if parameter.grad is not None]
