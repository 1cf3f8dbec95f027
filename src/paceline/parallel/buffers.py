"""Keeping saved buffers equal, whichever processes' forwards have changed them."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, nn

from paceline.config import internals
from paceline.runtime.parcels import exchange_values
from paceline.runtime.team import Team
from paceline.tensors.fingerprint import fingerprint


class Buffers:
    def __init__(self, team: Team) -> None:
        self._team = team
        # Weak, so that a model that the script has dropped can be freed.
        self._places: list[tuple[weakref.ref[nn.Module], str]] = []
        self._numbers: weakref.WeakKeyDictionary[nn.Module, range] = weakref.WeakKeyDictionary()
        self._agreed: list[tuple[Tensor | None, int]] = []

    def add(self, model: nn.Module) -> None:
        """Watch a model's buffers, starting them from the main process's values."""
        first = len(self._places)
        for module in model.modules():
            if module not in self._numbers:
                names = internals.saved_buffer_names(module)
                self._numbers[module] = range(len(self._places), len(self._places) + len(names))
                self._places += [(weakref.ref(module), name) for name in names]
        added = list(range(first, len(self._places)))
        self._agreed += map(self._state, added)
        self.equalise([added])

    def moved(self) -> list[int]:
        """torch's own BatchNorm kernel moves its statistics unnoticed, but not the count beside them."""
        moved = {number for number in range(len(self._places)) if self._has_moved(number)}
        for module in (self._places[number][0]() for number in list(moved)):
            moved.update(self._numbers[module] if isinstance(module, internals.BatchNorm) else ())
        return sorted(moved)

    def marks(self, of_values: bool) -> list[object]:
        """Each is the same for as long as its buffer is."""
        states = map(self._state, range(len(self._places)))
        return [fingerprint(buffer) if of_values else (id(buffer), version) for buffer, version in states]

    def name(self, number: int) -> str:
        module, name = self._places[number]
        return f"{name} of a {type(module()).__name__}"

    def make_equal(self, call: str) -> None:
        self.equalise(self._team.exchange(call, self.moved()))

    def equalise(self, moved: list[list[int]]) -> None:
        """Give each moved buffer the value that it has on the first process that moved it."""
        sources = {number: rank for rank, numbers in reversed(list(enumerate(moved))) for number in numbers}
        if not sources:
            return
        own = {number: self._state(number)[0] for number, rank in sources.items() if rank == self._team.rank}
        values = exchange_values(self._team, "making buffers equal", lambda: own)
        for number, rank in sources.items():
            if rank != self._team.rank:
                self._assign(number, values[rank][number])
            self._agreed[number] = self._state(number)

    @contextmanager
    def moving_alike(self, module: nn.Module) -> Iterator[None]:
        """Skip the copy for changes that all processes make in the same way."""
        unmoved = [number for number in self._numbers[module] if not self._has_moved(number)]
        yield
        for number in unmoved:
            self._agreed[number] = self._state(number)

    def _assign(self, number: int, value: Tensor | None) -> None:
        buffer = self._state(number)[0]
        if buffer is not None and value is not None and buffer.shape == value.shape and not buffer.is_sparse:
            buffer.data.copy_(value)
        elif (module := self._places[number][0]()) is not None:
            setattr(module, self._places[number][1], None if value is None else value.clone())

    def _state(self, number: int) -> tuple[Tensor | None, int]:
        module, name = self._places[number]
        buffer = getattr(module(), name, None)
        return buffer, 0 if buffer is None else internals.version(buffer)

    def _has_moved(self, number: int) -> bool:
        (buffer, version), (agreed, agreed_version) = self._state(number), self._agreed[number]
        return buffer is not agreed or version != agreed_version
