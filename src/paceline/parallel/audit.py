"""A last line of defence: noticing that the copies of a model have come apart, whatever the cause."""

import torch
from torch import Tensor

from paceline.config.errors import disagreement
from paceline.config.sites import warn
from paceline.runtime.layout import Layout
from paceline.runtime.team import Team
from paceline.tensors.elsewhere import is_elsewhere, is_staged
from paceline.tensors.mapped import is_left_alone
from paceline.tensors.sharded import is_sharded

_LONGEST_GAP = 256
_TOLERANCE = 1e-5  # processes on different hardware may round differently


def is_due(count: int) -> bool:
    """Check often at first, where most mistakes show, and later so rarely that it costs nothing."""
    return count.bit_count() == 1 or count % _LONGEST_GAP == 0


class Audit:
    def __init__(self, layout: Layout, parameters: list[Tensor]) -> None:
        self._layout, self._parameters = layout, parameters
        self._ticks = 0
        self.is_on = self.is_fatal = True

    def check_soon(self) -> None:
        self._ticks = 0

    def tick(self) -> None:
        self._ticks += 1
        if is_due(self._ticks):
            self.check()

    @torch.no_grad()
    def check(self) -> None:
        whole = [
            at
            for at, each in enumerate(self._parameters)
            if each.is_floating_point() and not (is_sharded(each) or is_left_alone(each))
        ]
        staged = {at for at in whole if is_staged(self._parameters[at])}
        self._compare(self._layout.world, [at for at in whole if at not in staged])
        self._compare(self._layout.stage, [at for at in sorted(staged) if not is_elsewhere(self._parameters[at])])

    def _compare(self, team: Team, numbers: list[int]) -> None:
        if team.size == 1 or not numbers or not self.is_on:
            return
        own = torch.tensor([_summary(self._parameters[number]) for number in numbers], dtype=torch.float64)
        summaries = torch.tensor(team.exchange("comparing the model's copies", own.tolist()), dtype=own.dtype)
        allowed = _TOLERANCE * summaries[0].abs().sum(1, keepdim=True)
        apart = ((summaries - summaries[0]).abs() > allowed) | (summaries.isnan() != summaries[0].isnan())
        for position in apart.any(2).any(0).nonzero().flatten().tolist()[:1]:
            shape = tuple(self._parameters[numbers[position]].shape)
            error = disagreement(
                f"the values of parameter {numbers[position]}, of shape {shape}",
                {
                    rank: f"sum {total:.9g}, norm {norm:.9g}"
                    for rank, (total, norm) in zip(team.members, summaries[:, position].tolist(), strict=True)
                },
                "Something changed weights or gradients differently on each: a `.grad` set by hand, noise drawn "
                "outside `same_randomness()`, a branch on the local loss, or an optimizer that was not prepared.",
            )
            if self.is_fatal:
                raise error
            self.is_on = False
            warn(str(error))


def _summary(parameter: Tensor) -> list[float]:
    values = parameter.to(torch.promote_types(parameter.dtype, torch.float32))
    return torch.stack([values.sum(), torch.linalg.vector_norm(values)]).tolist()
