"""`pipeline_step`: a share of the batch, cut into micro-batches that add up to what it gives in one piece."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from paceline.config import internals
from paceline.config.errors import PacelineError
from paceline.data import slicing
from paceline.data.shares import dealt_slice, even_sizes
from paceline.parallel import caches
from paceline.parallel.pipeline.running import Pipeline
from paceline.parallel.pipeline.summing import sum_over_stages
from paceline.runtime.parcels import exchange_values
from paceline.tensors import nested
from paceline.training import loss as losses
from paceline.training.engine import Engine
from paceline.training.weighting import SUMS, Decision, Facts, Weight, loop_in_doubt

_CALL = "pipeline_step"
_CUTTING = "pipeline_step cuts its arguments along their first dimension. Let the function refer to anything else."


class _Piece(NamedTuple):
    batch: list[Any]
    rows: int
    is_real: bool


class _Totals(NamedTuple):
    """What the last stage has learnt from the losses."""

    decision: Decision
    """As of the whole batch on one process, with a weight for each group of terms."""
    group: int
    """The group whose gradient has been taken."""
    factor: float
    """What turns that into the gradient of its mean."""
    counts: list[float] | None
    """Of each micro-batch's loss on this process. None if the loss is a sum."""


def pipeline_step(engine: Engine, function: Any, batch: Sequence[Any], count: Any, reduction: str | None) -> Any:
    if not callable(function) or not (count is None or callable(count)):
        raise PacelineError("pipeline_step needs a function of the batch, and so does its count=, if there is one.")
    pipeline, trains = engine.pipeline, torch.is_grad_enabled()
    losses.read_given(count, reduction)
    if pipeline is None:
        result = function(*batch)
        if trains:
            engine.backward(_loss_in(result), count and count(*batch), reduction, None, inputs=None)
        return nested.map_tensors(Tensor.detach, result)
    pieces = _cut(engine, batch, pipeline.micro_batches, trains)
    runs = [partial(function, *piece.batch) for piece in pieces]
    with engine.world.streams.forward() if trains else nullcontext():
        if trains:
            results, drew, counts = _train(engine, pipeline, batch, pieces, runs, count, reduction)
        else:
            results, drew = pipeline.run(_CALL, batch, runs)
            counts = [losses.read_count(count(*each.batch)) if count else each.rows for each in pieces]
        pipeline.move_on(drew)

    def join() -> Any:
        kept = [at for at, piece in enumerate(pieces) if piece.is_real] or [0]
        weights = None if counts is None or reduction == "sum" else [counts[at] for at in kept]
        parts = [caches.replaced(results[at], None) for at in kept]
        if count is None and reduction is None:
            _require_no_other_scalar(parts[0], _loss_in(parts[0]) if trains else None)
        return _join(parts, [pieces[at].rows for at in kept], weights)

    joined = _from_last(pipeline, join)
    if trains:
        engine.means.remember_value(_loss_in(joined), sum(counts or [pieces[0].is_real]), is_sum=counts is None)
    return joined


def _from_last(pipeline: Pipeline, compute: Callable[[], Any]) -> Any:
    return exchange_values(pipeline.team, _CALL, compute if pipeline.is_last else lambda: None)[-1]


def _cut(engine: Engine, batch: Sequence[Any], most: int, trains: bool) -> list[_Piece]:
    """Copies of the pipeline run as many micro-batches as each other, since they meet in each."""

    def measure() -> int:
        rows = next((each for each in map(slicing.count_samples, batch) if each is not None), None)
        if not rows:
            raise PacelineError("pipeline_step found no samples. Pass it the batch, after the function.")
        if trains and any(each.requires_grad for each in nested.tensors(batch)):
            raise PacelineError("An argument of pipeline_step requires gradients. Compute it inside the function.")
        return rows

    loops, team = engine.loops, engine.team
    meets = trains or bool(engine.gradients.checks)
    every = team.exchange_result(_CALL, measure) if meets else [measure()] * team.size
    loops.note_forward(batch, trains)
    is_real, rows, parts = loops.forward_is_real(), every[team.rank], min(most, max(every))
    cut = partial(slicing.cut, samples=rows, advice=_CUTTING)
    return [
        _Piece(
            [cut(each, part=dealt_slice(rows, parts, at), place=f"Argument {n + 1}") for n, each in enumerate(batch)],
            size or 1,
            is_real and size > 0,
        )
        for at, size in enumerate(even_sizes(rows, parts))
    ]


def _train(
    engine: Engine, pipeline: Pipeline, batch: Any, pieces: list[_Piece], runs: Any, count: Any, reduction: str | None
) -> tuple[list[Any], bool, list[float] | None]:
    """Terms with unrelated counts have weights that are known only at the end, and so each takes a run of its own."""
    call = engine.begin_backward()
    engine.require_same_place(engine.team.exchange(_CALL, engine.place))
    waiting: list[int | None] = [None]
    for group in waiting:
        with engine.gradients.apart() as fresh, engine.scaling() as scale:
            weigher = _Weigher(engine, pieces, group, scale, count, reduction)
            results, drew = pipeline.run(_CALL, batch, runs, weigher)
        totals: _Totals = _from_last(pipeline, weigher.totals)
        sum_over_stages(pipeline.team, engine.gradients.parameters, fresh)
        if group is None:
            engine.begin_adding(call, totals.decision)
            waiting += (each.group for each in totals.decision.weights if each.group != totals.group and each.total)
        engine.add_gradients(call, totals.decision, totals.group, totals.factor, fresh)
    engine.loops.take_share_of_loss()
    engine.end_adding()
    return results, drew, totals.counts


class _Weigher:
    """Weights each micro-batch by its count. Until the total is known, the first one's stands in for the usual."""

    def __init__(
        self, engine: Engine, pieces: list[_Piece], group: int | None, scale: float, count: Any, reduction: str | None
    ) -> None:
        self._engine, self._pieces, self._group, self._scale = engine, pieces, group, scale
        self._count, self._reduction = count, reduction
        self._decisions: list[Decision] = []
        self._expected = 0.0
        self._divisors: list[Tensor] = []

    def around_backward(self, piece: int) -> AbstractContextManager[None]:
        return nullcontext() if self._pieces[piece].is_real else self._engine.gradients.as_filler()

    def backward(self, piece: int, result: Any) -> None:
        engine, (batch, rows, is_real) = self._engine, self._pieces[piece]
        loss = None

        def report() -> Facts:
            nonlocal loss
            loss = losses.Loss(_loss_in(result), self._count and self._count(*batch), self._reduction, None)
            if engine.has_gathered_gradients and len(self._pieces) > 1:
                raise PacelineError("gather(grad=True) would see only a micro-batch. Set micro_batches=1.")
            facts = loss.facts_of(rows * is_real, rows, engine.loops, engine.has_gathered_gradients)
            self._require_own_divisors(loss)
            return facts

        facts = engine.team.exchange_result(_CALL, report)
        assert loss is not None
        self._decisions.append(decision := engine.decide(facts))
        self._group = decision.weights[0].group if self._group is None else self._group
        total = decision.totals.get(self._group, 0.0)
        self._expected = self._expected or total * (1 if self._group == SUMS else len(self._pieces))
        factor = total and self._scale * total / self._expected
        weights = [
            each.on(engine.team.rank) * factor if each.group == self._group else None for each in decision.weights
        ]
        loss.backward([0.0] * len(weights) if set(weights) == {None} else weights, bool(engine.gradients.sharded))

    def totals(self) -> _Totals:
        decisions, rank = self._decisions, self._engine.team.rank
        if len({each.is_loop_over_samples for each in decisions}) > 1:
            raise loop_in_doubt()
        totals: dict[int, float] = defaultdict(float)
        for decision in decisions:
            for group, total in decision.totals.items():
                totals[group] += total
        weights = [Weight((total,), group) for group, total in totals.items()]
        whole = Decision(weights, sum(each.samples for each in decisions), decisions[0].is_loop_over_samples)
        assert self._group is not None
        factor = 1.0 if self._group == SUMS or not self._expected else self._expected / totals[self._group]
        is_sum = decisions[0].weights[0].group == SUMS
        return _Totals(whole, self._group, factor, None if is_sum else [d.weights[0].counts[rank] for d in decisions])

    def _require_own_divisors(self, loss: losses.Loss) -> None:
        """A divisor is taken for the micro-batch's count, and one that all of them share is not."""
        divisors = loss.tensor_divisors()
        known = set(map(internals.storage_identity, self._divisors))
        if any(internals.storage_identity(each) in known and not each.storage_offset() for each in divisors):
            raise PacelineError(
                "Every micro-batch's loss is divided by the same tensor, such as the whole batch's count. Count "
                "inside the function, or pass reduction='sum' to add the losses as they are."
            )
        self._divisors = divisors


def _loss_in(result: Any) -> Any:
    loss = result.get("loss") if isinstance(result, Mapping) else result[0] if type(result) is tuple else result
    loss = getattr(loss, "loss", loss)
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        raise PacelineError(
            "pipeline_step's function must return the loss: alone, first in a tuple, or under the name 'loss'. For "
            f"inference, call it under torch.no_grad(). It returned {nested.describe(result)}."
        )
    return loss


def _require_no_other_scalar(result: Any, loss: Tensor | None) -> None:
    def is_scalar(value: Any) -> bool:
        if isinstance(value, list) and nested.is_column(value, None):
            return False
        if (items := nested.children(value)) is not None:
            return any(map(is_scalar, items.values()))
        return value is not loss and (isinstance(value, int | float) or getattr(value, "ndim", None) == 0)

    if is_scalar(result):
        raise PacelineError(
            "pipeline_step's function returns a number that could be a sum or a mean over its micro-batch. Return a "
            "value for each sample, or say how all its numbers add up with count= or reduction=."
        )


def _join(parts: list[Any], rows: list[int], weights: list[float] | None) -> Any:
    first = parts[0]
    if isinstance(first, int | float) or (isinstance(first, Tensor) and not first.dim()):
        if weights is None or len(parts) == 1:
            return sum(parts)
        # A micro-batch with nothing to count has a mean of NaN, which must not spread.
        counted = [part * (weight / sum(weights)) for part, weight in zip(parts, weights, strict=True) if weight]
        return sum(counted) if counted else first
    if isinstance(first, Tensor):
        if len({part.shape[1:] for part in parts}) > 1:
            shapes = [tuple(part.shape) for part in parts]
            raise PacelineError(f"pipeline_step cannot join results of shapes {shapes} along their first dimension.")
        return torch.cat(parts)
    if isinstance(first, list) and all(map(nested.is_column, parts, rows)):
        return [item for part in parts for item in part]
    if (items := nested.children(first)) is not None:
        columns: list[Any] = list(map(nested.children, parts))
        return nested.rebuild(first, {key: _join([each[key] for each in columns], rows, weights) for key in items})
    if first is not None:
        raise PacelineError(
            f"pipeline_step cannot join results of type {type(first).__name__}. Return tensors or lists."
        )
    return None
