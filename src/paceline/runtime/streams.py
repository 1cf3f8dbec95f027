"""Two random streams behind torch's, NumPy's and Python's global generators.

The shared stream is equal on all processes and decides shuffles, splits and initial weights. Each process's own
stream decides dropout and noise. The own stream is seeded from the shared one, so one seed repeats a run, and
nothing drawn from it changes the shared one, so the number of processes does not either.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from weakref import WeakSet

import numpy as np
import torch

from paceline.runtime import generators
from paceline.runtime.generators import Live, Snapshot, derive_seed, seed_generators


class RandomStreams:
    def __init__(self, rank: int) -> None:
        self.device: torch.device | None = None
        """The accelerator whose generator is switched along with the CPU's."""
        self.awaited: WeakSet[Any] = WeakSet()
        """Loaders whose loops were running in a loaded checkpoint. As then, a new loop does not reseed."""
        self.loaded: dict[str, Any] | None = None
        """Both streams as a checkpoint had them, until the run moves on."""
        self.rank = rank
        """Processes that work on the same share of a batch have the same, and so draw alike."""
        self._loops = self._loops_at_load = 0
        self._override: bool | None = None
        self._own_is_active = False
        self._own_bits = np.random.MT19937(0)
        self._parked: Live | None = None

    def shared(self) -> AbstractContextManager[None]:
        """A context in which draws agree on all processes."""
        return self._overridden(own=False)

    def shared_seed(self) -> int:
        """A seed that stands for the shared stream's present state, without drawing from it."""
        with self.shared():
            return generators.torch_mark()

    def enter_loop(self, seed: int) -> None:
        self._loops += 1
        self._switch()
        if self._loops == 1 and not self.awaited:
            self._seed_own(seed)

    def resume_loop(self) -> None:
        """Enter a loop that a checkpoint interrupted. What the script drew on its way back here is undone."""
        rewinds = self._loops <= self._loops_at_load
        self._loops += 1
        self._switch()
        if rewinds and self.loaded is not None:
            self._restore(self.loaded)

    def leave_loop(self) -> None:
        self._loops -= 1
        self._switch()

    @contextmanager
    def forward(self) -> Iterator[None]:
        """Give a training forward the own stream, also outside a loop."""
        if self._loops or self._override is not None:
            yield
            return
        seed = self.shared_seed()
        self._loops += 1
        self._switch()
        self._seed_own(seed)
        undrawn = generators.probe(self.device)
        try:
            yield
        finally:
            drew = generators.probe(self.device) != undrawn
            self.leave_loop()
            if drew:  # or the next forward would get the same seed
                generators.advance()

    def reseed(self, seed: int) -> None:
        with self.shared():
            seed_generators(seed, self.device)
        if self._loops or self.awaited:
            self._seed_own(self.shared_seed())

    def shared_state(self) -> Snapshot:
        with self.shared():
            return generators.snapshot(self.device)

    def set_shared_state(self, state: Snapshot) -> None:
        with self.shared():
            generators.restore(state, self.device)

    def state(self) -> dict[str, Any]:
        """Both streams. Nothing is switched, so a run that saves draws what one that does not would."""
        if self.loaded is not None and self.awaited:
            return self.loaded
        active = generators.snapshot(self.device)
        parked = self._parked and generators.snapshot(self.device, self._parked)
        return {"shared": parked, "own": active} if self._own_is_active else {"shared": active, "own": parked}

    def load(self, state: dict[str, Any], is_this_process: bool) -> None:
        """Take both streams from `state`. If another process saved it, this one derives an own stream from it."""
        if state["own"] is None or not is_this_process:
            with self._overridden(own=True):
                generators.restore(state["own"] or state["shared"], self.device)
                self._seed_own(generators.mark())
                state = state | {"own": generators.snapshot(self.device)}
        self._restore(state)
        self.loaded, self._loops_at_load = state, self._loops

    def _restore(self, state: dict[str, Any]) -> None:
        for own in (not self._own_is_active, self._own_is_active):  # the one in use last, so that it is not switched
            with self._overridden(own):
                generators.restore(state["own" if own else "shared"], self.device)

    @contextmanager
    def _overridden(self, own: bool) -> Iterator[None]:
        before, self._override = self._override, own
        self._switch()
        try:
            yield
        finally:
            self._override = before
            self._switch()

    def _seed_own(self, seed: int) -> None:
        with self._overridden(own=True):
            seed_generators(derive_seed(seed, self.rank), self.device)

    def _switch(self) -> None:
        wanted = self._loops > 0 if self._override is None else self._override
        if wanted != self._own_is_active:
            leaving = generators.capture(self.device)
            generators.install(self._parked or leaving._replace(numpy=self._own_bits), self.device)
            self._parked, self._own_is_active = leaving, wanted
