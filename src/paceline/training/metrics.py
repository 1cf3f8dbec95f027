"""`mean`: the value that one process would have computed over the whole batch."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from paceline.config import internals
from paceline.config.errors import require_same
from paceline.data.loops import Loops
from paceline.runtime.collectives import SAME_SHAPES, map_numeric, require_numeric
from paceline.runtime.parcels import exchange_values
from paceline.runtime.team import Team
from paceline.tensors import nested
from paceline.training import entropies
from paceline.training.loss import Loss, read_count
from paceline.training.terms import read_terms, scalars_below
from paceline.training.weighting import SUMS, Decision

_KEY = "paceline_count"
_ROUNDING = 3e-7  # of a division and a product in fp32


class _Count(NamedTuple):
    size: float
    is_sum: bool = False


class Means:
    def __init__(self, team: Team, loops: Loops, watches_entropies: bool) -> None:
        self._team, self._loops = team, loops
        self._last_loss: tuple[Tensor, _Count] | None = None
        self._last_divisors: list[float] = []
        self._entropies = entropies.start_noting() if team.size > 1 and watches_entropies else ()

    def remember(self, loss: Loss, decision: Decision) -> None:
        """Keep a loss's counts, since backward frees the graph that they were read from."""
        counts = [_Count(weight.counts[self._team.rank], weight.group == SUMS) for weight in decision.weights]
        self._last_loss = (loss.value.detach(), counts[0])
        self._last_divisors = [each.number for term in loss.terms[:1] for each in term.scaling.divisors[:1]]
        if len(counts) == len(loss.terms):
            for term, count in zip(loss.terms, counts, strict=True):
                internals.notes(term.node)[_KEY] = count

    def remember_value(self, value: Tensor, count: float, is_sum: bool) -> None:
        self._last_loss, self._last_divisors = (value, _Count(count, is_sum)), []

    def mean(self, value: Any, count: Any = None) -> Any:
        def report() -> tuple[list[Tensor], list[_Count | None], float, str]:
            require_numeric("mean", value)
            leaves = [leaf for leaf in nested.leaves(value) if leaf is not None]
            share = self._loops.share_of(value)
            samples = 1 if share is None else share.sizes[self._team.rank]
            if count is None:
                counts = [self._count_of(leaf) if samples else _Count(0) for leaf in leaves]
            else:
                counts = [_Count(read_count(count) * bool(samples))] * len(leaves)
            tensors: list[Tensor] = []
            map_numeric(lambda tensor: tensors.append(tensor) or tensor, value)  # type: ignore[func-returns-value]
            return tensors, counts, samples, nested.describe(value)

        tensors, counts, samples, shapes = zip(*exchange_values(self._team, "mean", report), strict=True)
        require_same("what to average", shapes, SAME_SHAPES)
        columns = zip(zip(*tensors, strict=True), zip(*counts, strict=True), strict=True)

        def average(own: Tensor) -> Tensor:
            parts, known = next(columns)
            weights = samples if None in known else [each.size for each in known]
            is_sum = None not in known and any(each.is_sum for each in known)
            dtype = torch.promote_types(own.dtype, torch.float32) if own.is_floating_point() else torch.float64
            # A share with nothing to count has a mean of NaN, which must not spread.
            counted = [(part.to(dtype), weight) for part, weight in zip(parts, weights, strict=True) if weight]
            if not counted:
                return torch.full_like(own, math.nan, dtype=dtype)
            total, first = 1 if is_sum else sum(weights), counted[0][0]
            mean = torch.stack([part * (weight / total) for part, weight in counted]).sum(0)
            # Equal values come back to the bit. Asking first would make the host wait for a device.
            return mean if is_sum else first.where(torch.stack([part == first for part, _ in counted]).all(), mean)

        return map_numeric(average, value)

    def _count_of(self, leaf: Any) -> _Count | None:
        """The count that backward used, or would use, if this value is a loss."""
        if self._team.size == 1 or not (isinstance(leaf, float) or (isinstance(leaf, Tensor) and leaf.numel() == 1)):
            return None
        node = getattr(leaf, "grad_fn", None)
        for below in scalars_below(node) if node else ():
            if _KEY in internals.notes(below):
                return _Count(*internals.notes(below)[_KEY])
        loss, count = self._last_loss or (None, None)
        if loss is not None and _shares_memory(leaf, loss):  # with no wait for a device
            return count
        if entropy := next((each for each in self._entropies if _is_equal(leaf, each.value)), None):
            return _Count(entropy.size())
        # The script may have divided it for backward, by the batches in a step.
        scaled = [(1, 0.0), *((divisor, _ROUNDING) for divisor in self._last_divisors)]
        if loss is not None and any(_is_equal(leaf, loss * factor, tolerance) for factor, tolerance in scaled):
            return count
        try:
            tokens = None if node is None else read_terms(leaf, None)[0].reduction.tokens  # type: ignore[arg-type]
        except RuntimeError:  # the graph of an earlier backward, already freed
            return None
        return None if tokens is None else _Count(tokens)


def _shares_memory(value: Any, loss: Tensor) -> bool:
    return isinstance(value, Tensor) and value.data_ptr() == loss.data_ptr()


def _is_equal(value: Any, loss: Tensor, tolerance: float = 0) -> bool:
    numbers = float(value.detach() if isinstance(value, Tensor) else value), float(loss)
    return math.isclose(*numbers, rel_tol=tolerance) or all(map(math.isnan, numbers))
