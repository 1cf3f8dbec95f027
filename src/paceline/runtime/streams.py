"""Two random streams behind torch's, NumPy's and Python's global generators.

The shared stream is equal on all processes and decides shuffles, splits and initial weights. Each process's own
stream decides dropout, noise and augmentation. The own stream is seeded from the shared one, so one seed
repeats a run, and nothing drawn from it changes the shared one, so the number of processes does not either.
"""

import random
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
import torch
import xxhash


def derive_seed(*parts: object) -> int:
    return xxhash.xxh3_64_intdigest(repr(parts).encode()) >> 1


def seed_generators(seed: int, device: torch.device | None = None) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    if device is not None:
        torch.get_device_module(device).manual_seed(seed)


class RandomStreams:
    def __init__(self, rank: int) -> None:
        self.device: torch.device | None = None
        """The accelerator whose generator is switched along with the CPU's."""
        self._rank = rank
        self._loops = 0
        self._override: bool | None = None
        self._own_is_active = False
        self._own_bits = np.random.MT19937(0)
        self._parked: tuple[Any, ...] | None = None

    def shared(self) -> AbstractContextManager[None]:
        """A context in which draws agree on all processes."""
        return self._overridden(own=False)

    def own(self) -> AbstractContextManager[None]:
        """A context, within a loop, in which draws differ between processes."""
        return self._overridden(own=True)

    def shared_seed(self) -> int:
        """A seed that stands for the shared stream's present state, without drawing from it."""
        with self.shared():
            return xxhash.xxh3_64_intdigest(torch.get_rng_state().numpy().data)

    def enter_loop(self, seed: int) -> None:
        self._loops += 1
        if self._loops == 1:
            self._seed_own(seed)
        self._switch()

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
        self.enter_loop(seed)
        undrawn = self._probe()
        self._seed_own(seed)
        try:
            yield
        finally:
            drew = self._probe() != undrawn
            self.leave_loop()
            if drew:  # or the next forward would get the same seed
                torch.empty((), dtype=torch.int64, device="cpu").random_()

    def reseed(self, seed: int) -> None:
        with self.shared():
            seed_generators(seed, self.device)
        if self._loops:
            self._seed_own(self.shared_seed())

    def shared_state(self) -> tuple[Any, ...]:
        with self.shared():
            python, _, cpu, device = self._capture()
            return python, np.random.get_state(legacy=False), cpu, device

    def set_shared_state(self, state: tuple[Any, ...]) -> None:
        python, numpy, cpu, device = state
        with self.shared():
            self._install((python, np.random.mtrand.get_bit_generator(), cpu, device))
            np.random.set_state(numpy)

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
        own_seed = derive_seed(seed, self._rank)
        if self._override is None:
            self._switch()
            seed_generators(own_seed, self.device)
        else:
            with self.own():
                seed_generators(own_seed, self.device)

    def _switch(self) -> None:
        wanted = self._loops > 0 if self._override is None else self._override
        if wanted != self._own_is_active:
            leaving = self._capture()
            self._install(self._parked or (leaving[0], self._own_bits, *leaving[2:]))
            self._parked, self._own_is_active = leaving, wanted

    def _capture(self) -> tuple[Any, ...]:
        # NumPy's generator is swapped whole, since copying its state takes longer than all the rest.
        device = self.device and torch.get_device_module(self.device).get_rng_state(self.device)
        return random.getstate(), np.random.mtrand.get_bit_generator(), torch.get_rng_state(), device

    def _install(self, state: tuple[Any, ...]) -> None:
        python, numpy, cpu, device = state
        random.setstate(python)
        np.random.mtrand.set_bit_generator(numpy)
        torch.set_rng_state(cpu)
        if device is not None and self.device is not None:
            torch.get_device_module(self.device).set_rng_state(device, self.device)

    def _probe(self) -> tuple[Any, ...]:
        """Values that tell one state of the generators from another. It draws from them."""
        device = self.device and torch.get_device_module(self.device).get_rng_state(self.device).tolist()
        return random.random(), np.random.random(), torch.get_rng_state().numpy().tobytes(), device
