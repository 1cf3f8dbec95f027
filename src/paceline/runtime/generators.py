"""Python's, NumPy's and torch's global random generators, handled as one."""

import ctypes
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash

_TWISTER_BYTES = 625 * 4  # 624 words and a position

Snapshot = dict[str, Any]
"""A copy of the generators' state that can be sent or stored."""


class Live(NamedTuple):
    """The generators' state in the form that is quickest to swap."""

    python: tuple[Any, ...]
    numpy: np.random.BitGenerator  # swapped whole, since copying its state takes longer than all the rest
    cpu: torch.Tensor
    device: torch.Tensor | None


def derive_seed(*parts: object) -> int:
    return xxhash.xxh3_64_intdigest(repr(parts).encode()) >> 1


def seed_generators(seed: int, device: torch.device | None = None) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    if device is not None:
        torch.get_device_module(device).manual_seed(seed)


def capture(device: torch.device | None) -> Live:
    on_device = None if device is None else torch.get_device_module(device).get_rng_state(device)
    return Live(random.getstate(), np.random.mtrand.get_bit_generator(), torch.get_rng_state(), on_device)


def install(live: Live, device: torch.device | None) -> None:
    random.setstate(live.python)
    np.random.mtrand.set_bit_generator(live.numpy)
    torch.set_rng_state(live.cpu)
    if live.device is not None and device is not None:
        torch.get_device_module(device).set_rng_state(live.device, device)


def snapshot(device: torch.device | None, parked: Live | None = None) -> Snapshot:
    """A copy of the present state, or of one that is `parked`."""
    live = parked or capture(device)
    version, words, spare = live.python
    return {
        "python": (version, np.array(words, dtype=np.uint32), spare),
        "numpy": parked.numpy.state if parked else np.random.get_state(legacy=False),
        "cpu": live.cpu.numpy(),
        **({} if device is None or live.device is None else {device.type: live.device.numpy()}),
    }


def restore(state: Snapshot, device: torch.device | None) -> None:
    version, words, spare = state["python"]
    random.setstate((version, tuple(words.tolist()), spare))
    np.random.set_state(state["numpy"])
    torch.set_rng_state(torch.from_numpy(state["cpu"]))
    if device is None:
        return
    module = torch.get_device_module(device)
    if device.type in state:
        module.set_rng_state(torch.from_numpy(state[device.type]), device)
    else:  # saved on another kind of device
        module.manual_seed(torch_mark())


def torch_mark(generator: torch.Generator = torch.default_generator) -> int:
    return xxhash.xxh3_64_intdigest(generator.get_state().numpy().data)


def mark() -> int:
    """A number that any draw from the CPU's generators changes."""
    bits = np.random.mtrand.get_bit_generator()
    if type(bits) is np.random.MT19937:  # its `state` takes longer than all the rest
        numpy = ctypes.string_at(bits.ctypes.state_address, _TWISTER_BYTES)
    else:
        numpy = repr(bits.state).encode()
    return xxhash.xxh3_64_intdigest(numpy) ^ torch_mark() ^ hash(random.getstate()[1])


def probe(device: torch.device | None) -> tuple[Any, ...]:
    """A value that any draw changes, on `device` too."""
    return mark(), device and torch.get_device_module(device).get_rng_state(device).tolist()


def advance() -> None:
    """For a stream whose state has been used as a seed, and must give another the next time."""
    torch.empty((), dtype=torch.int64, device="cpu").random_()


def forget_spare_normal() -> None:
    """NumPy makes normal numbers in pairs, and a swap of generators loses the second."""
    np.random.mtrand.set_bit_generator(np.random.mtrand.get_bit_generator())


class SideStream:
    """A stream to draw from for a while, which leaves the one in use where it was."""

    def __init__(self, device: torch.device | None) -> None:
        self.device = device
        self._bits = np.random.MT19937(0)
        self._parked: Live | None = None

    @contextmanager
    def active(self) -> Iterator[None]:
        """Go on from where the last such block left off."""
        leaving = capture(self.device)
        install(self._parked or leaving._replace(numpy=self._bits), self.device)
        try:
            yield
        finally:
            self._parked = capture(self.device)
            install(leaving, self.device)

    @contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        leaving = capture(self.device)
        np.random.mtrand.set_bit_generator(self._bits)
        seed_generators(seed, self.device)
        try:
            yield
        finally:
            install(leaving, self.device)
