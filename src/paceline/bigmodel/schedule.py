"""Which streamed layers to have at hand, and which to fetch ahead. It knows nothing of devices."""

from collections.abc import Sequence
from typing import NamedTuple


class Change(NamedTuple):
    drop: list[int]
    fetch: list[int]
    """The one that is needed first comes first."""


class Schedule:
    """Expects layers in their listed order, round and round, and then in the order that it has seen."""

    def __init__(self, sizes: Sequence[int], room: int) -> None:
        self._sizes, self._room = sizes, room
        self.at_hand: list[int] = []
        self._last: tuple[int, int] = (-1, -1)
        self._after: dict[int | tuple[int, int], int] = {}
        """By the last two layers, which tells a backward pass from a forward one; and by the last alone."""

    def use(self, layer: int) -> Change:
        """The layer is kept even if it is larger than the room."""
        if layer == self._last[1] and layer in self.at_hand:
            return Change([], [])
        self._after[self._last] = self._after[self._last[1]] = layer
        self._last = pair = self._last[1], layer
        wanted, room = [layer], self._room - self._sizes[layer]
        for _ in self._sizes:
            pair = pair[1], self._expected_after(*pair)
            if pair[1] not in wanted:
                if (room := room - self._sizes[pair[1]]) < 0:
                    break
                wanted.append(pair[1])
        before, self.at_hand = self.at_hand, wanted
        return Change([each for each in before if each not in wanted], [each for each in wanted if each not in before])

    def forget(self, layer: int) -> None:
        self.at_hand = [each for each in self.at_hand if each != layer]

    def _expected_after(self, earlier: int, layer: int) -> int:
        return self._after.get((earlier, layer), self._after.get(layer, (layer + 1) % len(self._sizes)))
