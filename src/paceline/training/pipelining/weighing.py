"""The last stage's part in training: weighting each micro-batch's loss, and adding the losses up."""

from collections import defaultdict
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from torch import Tensor
from torch.overrides import TorchFunctionMode

from paceline.config import internals
from paceline.config.errors import PacelineError
from paceline.training.engine import Engine
from paceline.training.loss import Loss
from paceline.training.pipelining.pieces import CALL, Piece, add_up, loss_in
from paceline.training.weighting import (
    SUMS,
    CouplingError,
    Decision,
    Facts,
    RunningMean,
    Weight,
    decide,
    loop_in_doubt,
)

_VALUE = "paceline_value"
_DEPENDS_ON_SIZE = (
    "The loss has a factor or a divisor that may be the size of its micro-batch, a count of the whole batch or a "
    "constant, and its graph does not say which. Pass pipeline_step reduction='sum' to add the losses as they are, "
    "reduction='mean' for a mean over samples, or count=."
)


class Totals(NamedTuple):
    """What the last stage has learnt from the losses."""

    decision: Decision
    """As of the whole batch on one process, with a weight for each group of terms."""
    group: int
    """The group whose gradient has been taken."""
    factor: float
    """What turns that into the gradient of its mean."""


class KeepingValues(TorchFunctionMode):
    """The graph has a loss's terms, but not their values."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if type(result) is Tensor and result.numel() == 1 and result.grad_fn is not None:
            internals.notes(result.grad_fn)[_VALUE] = result.detach().reshape(()).clone()
        return result


class Weigher:
    """The backward passes of one group of terms: the given one, or else the first."""

    def __init__(
        self, engine: Engine, pieces: list[Piece], group: int | None, scale: float, count: Any, reduction: str | None
    ) -> None:
        self._engine, self._pieces, self._scale, self._count, self._reduction = engine, pieces, scale, count, reduction
        self._parts = sum(not piece.is_probe for piece in pieces)
        self._mean = None if group is None else RunningMean(group, self._parts)
        self._facts: list[Facts] = []
        self._decisions: list[Decision] = []
        self._values: dict[int, list[tuple[Tensor, float]]] = defaultdict(list)
        """For each group, its part of each real micro-batch's loss, and its count there."""

    def around_backward(self, piece: int) -> AbstractContextManager[None]:
        return nullcontext() if self._pieces[piece].is_real else self._engine.gradients.as_filler()

    def backward(self, number: int, result: Any) -> None:
        engine, piece, losses = self._engine, self._pieces[number], []

        def report() -> bytes:
            losses.append(
                loss := Loss(loss_in(result), self._count and self._count(*piece.used), self._reduction, None)
            )
            if engine.has_gathered_gradients and len(self._pieces) > 1:
                raise PacelineError("gather(grad=True) would see only a micro-batch. Set micro_batches=1.")
            samples = piece.rows * (piece.is_real or piece.is_probe)
            facts = loss.facts_of(samples, piece.rows, engine.loops, engine.has_gathered_gradients)
            if piece.is_probe and self._facts and facts.terms and piece.rows != self._pieces[0].rows:
                self._compare_with(facts)
            self._facts += [facts] * piece.is_real
            return engine.decider.pack(facts)

        facts, (loss,) = engine.team.exchange_result(CALL, report), losses
        weights: list[float | None] = [0.0]
        if not piece.is_probe:
            self._decisions.append(decision := engine.decider.decide(facts))
            self._mean = mean = self._mean or RunningMean(decision.weights[0].group, self._parts)
            factor = self._scale * mean.add(decision)
            if mean.group in decision.totals:
                rank = engine.team.rank
                weights = [each.on(rank) * factor if each.group == mean.group else None for each in decision.weights]
            if piece.is_real or not number:
                self._keep_values(loss, decision)
        loss.backward(weights, bool(engine.gradients.sharded))

    def totals(self) -> Totals:
        decisions, totals = self._decisions, defaultdict[int, float](float)
        if len({each.is_loop_over_samples for each in decisions}) > 1:
            raise loop_in_doubt()
        for decision in decisions:
            for group, total in decision.totals.items():
                totals[group] += total
        weights = [Weight((total,), group) for group, total in totals.items()]
        whole = Decision(weights, sum(each.samples for each in decisions), decisions[0].is_loop_over_samples)
        assert self._mean is not None
        return Totals(whole, self._mean.group, self._mean.factor)

    def loss(self) -> tuple[Any, float, bool]:
        """That of this process's share, its count, and whether it is a sum."""
        columns = {group: list(zip(*pairs, strict=True)) for group, pairs in self._values.items()}
        value = sum(add_up(values, None if group == SUMS else counts) for group, (values, counts) in columns.items())
        first = self._decisions[0].weights[0].group
        return value, max(columns[first][1]) if first == SUMS else sum(columns[first][1]), first == SUMS

    def _keep_values(self, loss: Loss, decision: Decision) -> None:
        """One group, whose terms may have been made inside one of torch's functions, gets what the others leave."""
        pairs = list(zip(loss.terms, decision.weights, strict=False)) if len(decision.totals) > 1 else []
        unknown = [weight.group for term, weight in pairs if _VALUE not in internals.notes(term.node)]
        last = next(iter(unknown), decision.weights[0].group)
        values: dict[int, Any] = defaultdict(float)
        for term, weight in (pair for pair in pairs if pair[1].group not in (last, *unknown)):
            values[weight.group] += internals.notes(term.node)[_VALUE].nan_to_num(0) * term.scaling.factor
        values[last] = loss.value.detach() - sum(values.values())
        counts = {each.group: each.counts[self._engine.team.rank] for each in reversed(decision.weights)}
        for group, value in values.items():
            self._values[group].append((value, counts[group]))

    def _compare_with(self, probe: Facts) -> None:
        """Among micro-batches of one size, a number that equals it cannot be told from it."""
        try:
            together = decide([self._facts[0], probe], self._engine.decider.usual_term_counts)
        except CouplingError:
            raise
        except PacelineError as error:
            raise PacelineError(_DEPENDS_ON_SIZE) from error
        if together.is_loop_over_samples or self._decisions[0].is_loop_over_samples:
            return
        sums = [[each.group == SUMS for each in side.weights] for side in (together, self._decisions[0])]
        for column in zip(*(each.terms for each in (*self._facts, probe)), strict=False):
            divisors = {term.scaling.tensor_divisors for term in column}
            is_fixed = len(divisors) == 1 and max(divisors.pop(), default=0) > 1
            if sums[0] != sums[1] or (is_fixed and column[0].reduction.kind == "sum" and column[0].provenance.is_local):
                raise PacelineError(_DEPENDS_ON_SIZE)
