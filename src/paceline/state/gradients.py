"""Gradients that are yet to be stepped on, and the accumulation window that they belong to."""

from collections.abc import Callable
from functools import cache
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from paceline.checkpoint.saved import Saved
from paceline.checkpoint.shards import read_like
from paceline.config.errors import PacelineError
from paceline.tensors.elsewhere import is_elsewhere, is_staged
from paceline.tensors.sharded import is_sharded
from paceline.training.engine import Engine

Source = tuple[str | int, ...]


def window_state(engine: Engine) -> dict[str, Any]:
    window = engine.window
    is_open = not window.is_closing
    return {
        "position": window.position if is_open else 0,
        "counts": engine.ledger.counts() if is_open else None,
        "term_counts": sorted(engine.decider.usual_term_counts),
        "has_gathered": engine.has_gathered_gradients,
    }


def own_gradients(engine: Engine, names: dict[int, str]) -> tuple[dict[str, Any], dict[str, Any]]:
    """This process's part of each gradient, and those of sharded parameters, which are sums already.

    The main process also has those that all have alike. Of processes that work on one share, the first speaks for all.
    """
    gradients, window, spent = engine.gradients, engine.window, engine.leftovers.spent()
    engine.ledger.notice_changes()
    state: dict[str, Any] = {}
    of_shards: dict[str, Any] = {}
    for number, parameter in enumerate(gradients.parameters):
        held, pending = ([], []) if window.is_closing else engine.ledger.parts(number)
        is_in_ledger = bool(pending)
        if window.is_inside and number not in window.stepped:  # as the end of the micro-batch is about to
            held, pending = held + pending, []
        entry: dict[str, Any] = {key: parts for key, parts in (("held", held), ("pending", pending)) if parts}
        is_needed = gradients.counts_here(number) and id(parameter) not in spent and not is_in_ledger
        if parameter.grad is not None and is_needed:
            entry["local" if gradients.is_local(number) else "common"] = _unless_zero(parameter.grad)
        if engine.layout.pipeline.rank and number not in gradients.sharded and not is_staged(parameter):
            continue  # the first stage has the same
        if entry and id(parameter) in names:  # a parameter that has left its model is of no more use
            (of_shards if number in gradients.sharded else state)[names[id(parameter)]] = entry
    return {} if engine.layout.peers.rank else state, of_shards


def plan_load(engine: Engine, names: dict[int, str], saved: Saved) -> Callable[[], None]:
    window = saved.state("shared", "window")
    if window["position"] and engine.window.steps == 1:
        raise PacelineError(
            "It was saved inside an accumulation window, but gradient_accumulation_steps is 1 here. Set it as it "
            "was, or pass skip=['gradients'] to drop the unfinished window."
        )
    gradients, ledger = engine.gradients, engine.ledger

    found = _find(engine, names, saved)
    if engine.zero:
        entries = (entry for sides in found.values() for entry in chain(*sides))
        if window["position"] or any(value is not None for entry in entries for value in entry.values()):
            raise PacelineError("It has gradients, which DeepSpeed cannot take. Pass skip=['gradients'] to drop them.")
        found = {}

    def load() -> None:
        for number, (common, parts) in found.items():
            parameter = gradients.parameters[number]
            for entry in (each for each in common if "common" in each):
                parameter.grad = _for(parameter, entry["common"])
            for entry in (each for each in parts if "local" in each):
                gradients.add_local(number, _for(parameter, entry["local"]))
            for entry in parts:
                for key, size, gradient in entry.get("held", ()):
                    ledger.add_held(number, key, size, _for(parameter, gradient))
                for key, size, gradient in entry.get("pending", ()):
                    ledger.add_pending(key, size, {number: _for(parameter, gradient)})
        engine.has_put_off_sum = any(engine.world.exchange("load_state", gradients.has_local))
        engine.decider.usual_term_counts, engine.has_gathered_gradients = (
            set(window["term_counts"]),
            window["has_gathered"],
        )
        if window["position"]:
            engine.window.position, engine.window.is_closing = window["position"], False
            ledger.load_counts(window["counts"])
            ledger.remember_shown()

    return load


def forget(engine: Engine) -> None:
    """Gradients of the weights that a checkpoint has replaced must not be stepped on."""
    engine.gradients.clear()
    engine.ledger.reset()
    engine.window.position, engine.window.is_closing = int(engine.window.is_inside), True
    engine.window.loops, engine.has_put_off_sum = [], False


def _find(engine: Engine, names: dict[int, str], saved: Saved) -> dict[int, tuple[list[Any], list[Any]]]:
    """For each parameter, the entries that may hold a gradient for all, and those whose parts this process takes over.

    Only the sum of the parts matters. Of a sharded parameter, each process takes its shard of every part.
    """
    summed: Source = ("shared", "gradients")
    ranks = saved.state("shared", "data_ranks")
    by_share: list[list[Source]] = [
        [("own", process, "gradients") for process, each in enumerate(ranks) if each == rank]
        for rank in sorted(set(ranks))
    ]
    team, unread = engine.team, cache(lambda source: saved.unread(*source))
    taken = [summed] * (team.rank == 0) + list(chain(*by_share[team.rank :: team.size]))

    def entries(sources: list[Source], name: str, parameter: Tensor) -> list[Any]:
        having = [source for source in sources if name in unread(source)]
        if is_sharded(parameter):
            return [read_like(unread(source)[name], parameter) for source in having]
        return [saved.state(*source, name, on_cpu=True) for source in having]

    found = {}
    for number, parameter in enumerate(engine.gradients.parameters):
        name = "" if is_elsewhere(parameter) else names.get(id(parameter), "")
        parts = entries([summed, *chain(*by_share)] if is_sharded(parameter) else taken, name, parameter)
        found[number] = parts if is_sharded(parameter) else entries([summed, *by_share[0]], name, parameter), parts
    return found


def _unless_zero(gradient: Tensor) -> Tensor | None:
    """`zero_grad(set_to_none=False)` leaves zeros, which need no room."""
    is_zero = gradient.is_cpu and not (gradient.is_sparse or is_sharded(gradient)) and not gradient.count_nonzero()
    return None if is_zero else gradient


def _for(parameter: Tensor, gradient: Tensor | None) -> Tensor:
    # Copied, since one stored tensor may stand for several gradients that are then added to in place.
    return torch.zeros_like(parameter) if gradient is None else gradient.to(parameter.device, copy=True)
