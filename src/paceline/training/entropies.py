"""The latest cross-entropy means and their targets. Under `no_grad` or after `item()`, no graph has their counts."""

from collections import deque
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from paceline.config import internals

_MEAN = 1  # torch's number for that reduction


class Entropy(NamedTuple):
    value: Tensor
    targets: Tensor
    class_weights: Tensor | None
    ignored: int

    def size(self) -> float:
        counts = self.targets != self.ignored
        return float(
            counts.sum() if self.class_weights is None else self.class_weights[self.targets[counts].long()].sum()
        )


@cache
def start_noting() -> deque[Entropy]:
    """For the rest of the process. The newest comes first."""
    entropies: deque[Entropy] = deque(maxlen=4)

    def note(
        value: Any, targets: Any, weights: Any = None, reduction: int = _MEAN, ignored: int = -100, *_: Any
    ) -> None:
        is_plain = type(value) is Tensor and not (torch.compiler.is_compiling() or internals.inside_transform())
        if is_plain and reduction == _MEAN and not (value.is_meta or targets.is_floating_point()):
            kept = targets if value.requires_grad else targets.clone()  # an evaluation may go on to change them
            entropies.appendleft(Entropy(value.detach(), kept, weights, ignored))

    internals.after_cross_entropies(note)
    return entropies
