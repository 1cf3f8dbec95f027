"""Weighting losses for DeepSpeed, which keeps one running sum of the gradients."""

from typing import Any

from torch import Tensor

from paceline.config.errors import PacelineError
from paceline.data.roster import Roster
from paceline.parallel.gradients import Gradients
from paceline.training.loss import Loss
from paceline.training.weighting import Decision, RunningMean
from paceline.training.window import Window
from paceline.zero.running import Zero


class ZeroWindow:
    def __init__(self, zero: Zero, window: Window, gradients: Gradients, roster: Roster) -> None:
        self._zero, self._window, self._gradients, self._roster = zero, window, gradients, roster
        self._mean: RunningMean | None = None

    def backward(self, loss: Loss, decision: Decision, call: int, rank: int, options: dict[str, Any]) -> None:
        self._zero.check_batch(self._roster.batch_sizes, self._window.steps)
        if options.get("create_graph") or options.get("inputs") is not None:
            raise PacelineError("DeepSpeed takes neither create_graph nor inputs in backward.")
        window, part = self._window, 1.0
        if window.has_several:
            if not self._zero.has_gradients:
                self._mean = RunningMean(decision.weights[0].group, window.steps)
            elif window.position == 1 and not call:
                self._zero.require_idle("a new window")
            if call or self._mean is None or decision.totals.keys() != {self._mean.group}:
                raise PacelineError(
                    "DeepSpeed accumulates one loss for each micro-batch, whose terms have one count. Add the losses "
                    "up, and weight them as a whole with count= or reduction='mean'."
                )
            part = self._mean.add(decision)

        def differentiate(scale: float) -> list[int]:
            scale *= part * len(decision.weights[0].counts)  # DeepSpeed averages
            weights = [each.on(rank) * scale for each in decision.weights]
            return self._gradients.reached_by(lambda: loss.backward(weights, True, **options))

        self._zero.backward(differentiate, self._gradients.parameters)

    def clip(self, parameters: list[Tensor], limit: float, norm_type: float) -> Tensor:
        return self._zero.clip(parameters, limit, norm_type, self._take_factor())

    def step(self) -> bool:
        return self._zero.step(self._take_factor())

    def _take_factor(self) -> float:
        mean, self._mean = self._mean, None
        return mean.factor if mean else 1.0
