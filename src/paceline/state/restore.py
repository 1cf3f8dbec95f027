"""Putting a checkpoint's state into a run. All of it is checked, on every process, before any of it changes."""

from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import nn

from paceline.checkpoint.saved import Saved
from paceline.checkpoint.shards import read_like
from paceline.checkpoint.storage import failing_as
from paceline.config.errors import PacelineError
from paceline.config.sites import warn
from paceline.runtime import stateful
from paceline.state import compression, gradients, modules, optimizers
from paceline.state.run import Run, kind_of, optimized_names
from paceline.state.undo import plan_undo
from paceline.tensors import nested
from paceline.tensors.sharded import is_sharded

KINDS = ("models", "optimizers", "schedulers", "objects", "gradients", "loaders", "random", "trackers")
_ONLY_FOR_TRAINING = {"optimizers", "schedulers", "gradients", "loaders", "trackers"}


class Restore:
    def __init__(self, run: Run, saved: Saved, skip: Collection[str]) -> None:
        self.missed: list[str] = []
        """Kinds of state that the run has nothing to load into."""
        self._run, self._saved, self._engine, self._world = run, saved, run.engine, run.team
        self._wanted = set(KINDS) - set(skip) - ({"gradients"} if "models" in skip else set())
        self._members = run.members() | ({"objects": run.registered} if saved.is_foreign else {})
        self._is_same_size, self._own_rank = False, 0
        self._steps: list[Callable[[], object]] = []
        self._fallible: list[tuple[str, Any, Any]] = []
        self._notes: list[str] = []

    def perform(self, where: str) -> None:
        self._names, self._bare = self._run.parameter_names()
        undo: list[Callable[[], None]] = []
        try:
            for step in (self._plan, partial(self._load_fallible, undo)):
                self._world.exchange_result("load_state", partial(_refusing, where, step))
        except PacelineError:
            for step in reversed(undo):
                with suppress(Exception):  # the refusal is the error to report
                    step()
            raise
        with failing_as(f"The checkpoint in {where} was loaded only in part"):
            for each in self._steps:
                each()
        for note in self._notes if self._world.rank == 0 else ():
            warn(note)

    def _plan(self) -> None:
        if self._engine.zero:
            self._engine.zero.require_idle("load_state")
        kinds, members = self._saved.state("shared", "kinds"), self._members
        # What is a process's own goes with its share of the batch, however many processes work on that.
        theirs, layout = self._saved.state("shared", "data_ranks"), self._engine.layout
        self._is_same_size = len(set(theirs)) == layout.data.size
        if theirs == layout.data_ranks:
            self._own_rank = self._world.rank
        elif self._is_same_size:
            self._own_rank = theirs.index(layout.data.rank)
        if kinds["optimizers"] and not members["optimizers"] and "optimizers" in self._wanted:  # an evaluation
            unused = _ONLY_FOR_TRAINING | (set() if members["objects"] else {"objects"})
            self.missed = [key for key in members if key in unused & self._wanted and kinds[key]]
            self._wanted -= unused
        if self._saved.is_foreign:
            self._wanted -= {"gradients", "loaders", "trackers"}
        for key in members:
            if key in self._wanted:
                _require_same_kinds(key, list(map(kind_of, members[key])), kinds[key])
        if "models" in self._wanted:
            self._steps.append(partial(gradients.forget, self._engine))
        for key in KINDS:
            if key in self._wanted:
                getattr(self, f"_plan_{key}")()

    def _plan_models(self) -> None:
        for number, model in enumerate(self._members["models"]):
            self._plan_module(model, f"model {number}", "shared", "models", number)
        if self._bare and not self._saved.is_foreign:
            stored = self._saved.state("shared", "parameters")
            for name, parameter in self._bare.items():
                modules.require_fit(
                    parameter, stored.get(name), f"The parameter {name}, which is in no prepared model,"
                )
                self._steps.append(partial(torch.no_grad()(parameter.copy_), stored[name]))

    def _plan_optimizers(self) -> None:
        saved, scaler = self._saved, self._engine.scaler
        holder = self._engine.zero and self._engine.zero.holder
        for number, optimizer in enumerate(self._members["optimizers"]):
            state = (
                saved.unread("shared", "optimizers", number)
                if holder
                else optimizers.read_state(optimizer, saved, number)
            )
            saved_names = saved.state("shared", "optimized", number)
            names = optimized_names(optimizer, self._names)
            optimizers.require_fit(optimizer, state, names, saved_names, f"Optimizer {number}")
            read = partial(read_like, like=None)
            self._steps.append(holder.plan_load(state, read) if holder else partial(optimizers.load, optimizer, state))
        load_scale = holder.load_scale if holder else scaler and scaler.load_state_dict
        if load_scale and (scale := saved.state("shared", "scaler")):
            self._steps.append(partial(load_scale, scale))

    def _plan_schedulers(self) -> None:
        for number, scheduler in enumerate(self._members["schedulers"]):
            functions = {key: value for key, value in scheduler.state_dict().items() if callable(value)}
            state = functions | self._saved.state("shared", "schedulers", number)
            self._fallible.append((f"Scheduler {number}", scheduler, state))
            if self._saved.is_foreign and self._saved.processes > 1 and not self._engine.gradients.averages:
                self._notes.append(
                    f"Accelerate ticked scheduler {number} once for each of its {self._saved.processes} processes at "
                    "every step, unless it split batches. It goes on from that count, with one tick a step."
                )

    def _plan_objects(self) -> None:
        differing = self._saved.state("shared", "own_objects")
        for number, member in enumerate(self._members["objects"]):
            what = f"registered object {number} ({kind_of(member)})"
            path = ("own", self._own_rank, "objects", number) if number in differing else ("shared", "objects", number)
            if isinstance(member, nn.Module):
                self._plan_module(member, what, *path)
            else:
                self._fallible.append((f"The {what}", member, self._state_for(member, path)))
            if number in differing and not self._is_same_size:
                self._notes.append(
                    f"The {what} differed between the {self._saved.processes} processes that saved it. Each of the "
                    f"{self._world.size} here gets that of the main one."
                )

    def _state_for(self, member: Any, path: tuple[Any, ...]) -> Any:
        """Where the object has shards, as an average of a split model's weights does, it gets shards."""
        live = None
        with suppress(Exception):  # it may have no state before its first update
            live = stateful.state_of(member) if self._engine.gradients.sharded else None
        if not any(map(is_sharded, nested.tensors(live))):
            return self._saved.state(*path)
        return read_like(self._saved.unread(*path), live)

    def _plan_gradients(self) -> None:
        self._steps += (each.plan_load(self._engine, self._names, self._saved) for each in (gradients, compression))

    def _plan_loaders(self) -> None:
        entries = self._saved.state("own", 0, "loaders")
        if self._own_rank:
            entries |= self._saved.state("own", self._own_rank, "loaders")
        self._steps.append(self._engine.roster.plan_load(entries))

    def _plan_random(self) -> None:
        state = self._saved.state("own", self._own_rank, "random")
        self._steps.append(partial(self._engine.world.streams.load, state, self._is_same_size))

    def _plan_trackers(self) -> None:
        if self._run.trackers and (state := self._saved.state("own", 0, "trackers")):
            self._steps.append(partial(self._run.trackers.load_state_dict, state))

    def _plan_module(self, module: nn.Module, what: str, *path: str | int) -> None:
        weights = self._saved.weights(*path)
        self._steps.append(modules.plan_load(module, weights, what, self._saved.is_foreign))
        self._fallible += ((f"A part of {what}", *each) for each in modules.extra_states(module, weights))

    def _load_fallible(self, undo: list[Callable[[], None]]) -> None:
        """Only these objects themselves can tell whether their state fits, so they go first and can be put back."""
        for what, member, state in self._fallible:
            with failing_as(f"{what} refused its state"):
                undo.append(plan_undo(member))
                stateful.load_into(member, state)


def _refusing(where: str, step: Callable[[], None]) -> None:
    try:
        with failing_as("Its state cannot be read"):
            step()
    except PacelineError as error:
        raise PacelineError(f"The checkpoint in {where} was not loaded. {error}") from error


def _require_same_kinds(key: str, live: list[str], saved: list[str | None]) -> None:
    # A model or a registered object may be renamed, but one optimizer's state means nothing to another.
    is_other_kind = key in ("optimizers", "schedulers") and None not in saved and live != saved
    if len(live) != len(saved) or is_other_kind:
        theirs, ours = (f"{len(each)} ({', '.join(each)})" if any(each) else len(each) for each in (saved, live))  # type: ignore[arg-type]
        verb = "Register" if key == "objects" else "Prepare"
        raise PacelineError(
            f"Of {key}, it has {theirs} and this run has {ours}. {verb} the same ones in the same order before "
            f"load_state, or pass skip=[{key!r}] to load none of them."
        )
