"""What decides a loader's order: made equal on all processes, and put back after a checkpoint."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils.data import DataLoader

from paceline.data import inspection
from paceline.data.attributes import Attributes
from paceline.runtime import generators, stateful
from paceline.runtime.team import Team

State = dict[str, Any]


class Order:
    """A loader shares it with the copies that skip batches. The keys of its state are part of the checkpoint format."""

    def __init__(self, loader: DataLoader[Any], epoch: int) -> None:
        """`loader` is the one that all processes would read whole."""
        self.epoch = epoch
        self.current: State | None = None
        """The latest pass, unless it ran to its end."""
        self.loaded: State | None = None
        """The pass that a checkpoint interrupted."""
        self.has_workers = False
        """Whether the run has started persistent workers, in this process or before a checkpoint."""
        self._samplers = list(inspection.samplers(loader))
        self._parts = [each for each in (loader.dataset, *self._samplers) if hasattr(each, "set_epoch")]
        self._epochs = [getattr(each, "epoch", None) for each in self._parts]
        self._attributes = Attributes(loader)

    @property
    def loaded_position(self) -> int:
        return self.loaded["position"] if self.loaded and not self.loaded["is_at_end"] else 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch
        for part in self._parts:
            part.set_epoch(epoch)
        self._epochs = [getattr(each, "epoch", None) for each in self._parts]

    def state(self) -> State:
        is_over = self.current is not None and self.current["is_at_end"]
        return {"now": self._now(self.epoch + is_over), "pass": self.loaded or self.current}

    def at(self, position: int) -> State:
        """A state that is `position` batches into the next pass."""
        now = self._now(self.epoch)
        return {"now": now, "pass": {"start": now, "random": None, "ahead": None, "position": position, "is_at_end": 0}}

    def load(self, state: State) -> None:
        self._restore(state["now"])
        self.current, self.loaded = None, state["pass"]

    @contextmanager
    def starting(self, team: Team | None, skipped: int) -> Iterator[State]:
        """Around a pass's first batch. If it skips batches after a checkpoint, it is the pass that was interrupted."""
        loaded, self.loaded = self.loaded, None
        self._follow_script()
        if loaded and skipped and self.epoch - loaded["start"]["epoch"] in (0, loaded["is_at_end"]):
            self._restore(loaded["start"])
            stream, ahead = loaded["random"], loaded["ahead"] if skipped == loaded["position"] else None
        else:
            self.set_epoch(self.epoch)
            stream, ahead = self._agree(team) if team and team.size > 1 else None, None
        own = generators.snapshot(None)
        start = {"start": self._now(self.epoch), "random": stream or own, "ahead": ahead}
        self.current = start | {"position": skipped, "is_at_end": False}
        if stream:
            generators.restore(stream, None)
        try:
            yield self.current
        finally:
            if stream:
                generators.restore(own, None)

    def complete(self) -> None:
        self.epoch, self.current = self.epoch + 1, None

    def _follow_script(self) -> None:
        """A script may give the epoch to the sampler or the dataset, and not to the loader."""
        for part, given in zip(self._parts, self._epochs, strict=True):
            if type(epoch := getattr(part, "epoch", None)) is int and epoch != given:
                self.epoch = epoch

    def _agree(self, team: Team) -> generators.Snapshot | None:
        """Returns the main process's random state, if the order comes from that and this process has another."""
        drawing = [each for each in self._samplers if hasattr(each, "generator")]
        if not drawing:
            return None
        is_global = any(each.generator is None and not hasattr(each, "initial_seed") for each in drawing)
        states = [stateful.is_generator(each.generator) and stateful.state_of(each.generator) for each in drawing]
        own = states, self._seeds(), is_global and (generators.torch_mark(), generators.snapshot(None))
        states, seeds, random = team.exchange("the start of a loop over a prepared loader", own)[0]
        for sampler, state in zip(drawing, states, strict=True):
            if stateful.is_generator(sampler.generator):
                stateful.load_into(sampler.generator, state)
        self._set_seeds(seeds)
        return random[1] if random and random[0] != generators.torch_mark() else None

    def _now(self, epoch: int) -> State:
        changes = self._attributes.changes()
        return {"epoch": epoch, "attributes": changes, "seeds": self._seeds(), "has_workers": self.has_workers}

    def _restore(self, state: State) -> None:
        self._attributes.restore(state["attributes"])
        self._set_seeds(state["seeds"])
        self.has_workers = state.get("has_workers", False)
        self.set_epoch(state["epoch"])

    def _seeds(self) -> list[int]:
        return [each.initial_seed for each in self._samplers if isinstance(each, SeedableRandomSampler)]

    def _set_seeds(self, seeds: list[int]) -> None:
        seedable = (each for each in self._samplers if isinstance(each, SeedableRandomSampler))
        for sampler, seed in zip(seedable, seeds, strict=False):
            sampler.initial_seed = seed


class SeedableRandomSampler(torch.utils.data.RandomSampler):
    """Each epoch's order follows from one seed and the epoch's number."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        seed = kwargs.pop("data_seed", None)
        super().__init__(*args, **kwargs)
        self.initial_seed, self.epoch = torch.initial_seed() if seed is None else seed, 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __iter__(self) -> Iterator[int]:
        self.generator = (self.generator or torch.Generator()).manual_seed((self.initial_seed + self.epoch) % 2**64)
        yield from super().__iter__()
        self.epoch += 1
