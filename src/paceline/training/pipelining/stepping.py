"""The order of a `pipeline_step`."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from paceline.config import internals
from paceline.config.errors import PacelineError
from paceline.parallel.pipeline.running import Job, Outcome, Pipeline
from paceline.parallel.pipeline.summing import sum_over_stages
from paceline.runtime.parcels import exchange_values
from paceline.tensors import nested, sharded
from paceline.training.engine import Engine
from paceline.training.loss import read_count, read_given
from paceline.training.pipelining.pieces import CALL, Joiner, Piece, cut, loss_in
from paceline.training.pipelining.weighing import KeepingValues, Totals, Weigher


def pipeline_step(engine: Engine, function: Any, batch: Sequence[Any], count: Any, reduction: str | None) -> Any:
    if not callable(function) or not (count is None or callable(count)):
        raise PacelineError("pipeline_step needs a function of the batch, and so does its count=, if there is one.")
    pipeline, trains, given = engine.pipeline, torch.is_grad_enabled(), read_given(count, reduction)
    if pipeline is None:
        result = function(*batch)
        if trains:
            engine.backward(loss_in(result), count and count(*batch), reduction, None, inputs=None)
        return nested.map_tensors(Tensor.detach, result)

    def run(piece: Piece) -> Any:
        piece.used = engine.loops.copy_of(piece.batch)
        return function(*piece.used)

    def join() -> tuple[Any, Any]:
        counts = [read_count(count(*each.used)) if count else each.rows for each in pieces]
        joiner = Joiner(pieces, None if given == "reduction='sum'" else counts, given is not None)
        loss = weigher and weigher.loss()
        return joiner.join(outcome.results, {id(loss_in(outcome.results[0])): loss[0]} if loss else {}), loss

    is_checked = pipeline.is_due(function)
    pieces = cut(engine, batch, pipeline.micro_batches, with_probe=is_checked)
    is_cut = pipeline.micro_batches > 1 or pipeline.interleaves
    job = Job(CALL, batch, [partial(run, piece) for piece in pieces], is_checked, is_cut)
    with engine.world.streams.forward() if trains else nullcontext():
        make_weigher = partial(Weigher, engine, pieces, count=count, reduction=reduction)
        outcome, weigher = _train(engine, pipeline, job, make_weigher) if trains else (pipeline.run(job), None)
        outcome.move_on()
    result, loss = _from_last(pipeline, join)
    if loss:
        engine.means.remember_value(*loss)
    return result


def _train(engine: Engine, pipeline: Pipeline, job: Job, make_weigher: Any) -> tuple[Outcome, Weigher]:
    """Terms with unrelated counts have weights that are known only at the end, and so each group takes a run."""
    call = engine.begin_backward()
    engine.require_same_place(engine.team.exchange(CALL, engine.place))

    def run(job: Job, group: int | None) -> tuple[Outcome, Weigher, Totals]:
        with engine.gradients.apart() as fresh, engine.scaling() as scale:
            outcome = pipeline.run(job, weigher := make_weigher(group, scale))
        totals: Totals = _from_last(pipeline, weigher.totals)
        sum_over_stages(pipeline.team, engine.gradients.parameters, fresh)
        if group is None:
            engine.begin_adding(call, totals.decision)
        _add_gradients(engine, call, totals, fresh)
        return outcome, weigher, totals

    outcome, weigher, totals = run(job, None)
    keeping = job._replace(pieces=[partial(_keeping_values, each) for each in job.pieces]) if pipeline.is_last else job
    for group in (each.group for each in totals.decision.weights if each.group != totals.group):
        weigher = run(keeping, group)[1]
    engine.loops.take_share_of_loss()
    engine.end_adding()
    return outcome, weigher


def _add_gradients(engine: Engine, call: int, totals: Totals, fresh: dict[int, Tensor]) -> None:
    """Times the factor in `totals`, the `fresh` gradients are this process's part for a group of terms."""
    decision, group, factor = totals
    if engine.window.has_several and engine.window.is_closing:
        factor *= engine.ledger.part_of_window(call, group, decision)
    if factor != 1:
        internals.scale_each(list(map(sharded.local, fresh.values())), factor)
    if not engine.window.is_closing:
        engine.ledger.add_pending((call, group), decision.totals[group], fresh)
        return
    for number, gradient in fresh.items():
        engine.gradients.add_local(number, gradient)


def _keeping_values(function: Callable[[], Any]) -> Any:
    with KeepingValues():
        return function()


def _from_last(pipeline: Pipeline, compute: Callable[[], Any]) -> Any:
    return exchange_values(pipeline.team, CALL, compute if pipeline.is_last else lambda: None)[-1]
