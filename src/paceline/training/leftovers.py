"""Telling gradients that the run still needs from those that only wait for a `zero_grad`."""

from torch import Tensor


class Leftovers:
    def __init__(self) -> None:
        self._stepped: dict[int, list[Tensor]] = {}
        self._are_cleared: bool | None = None

    def note_step(self, parameters: list[Tensor]) -> None:
        if parameters:
            self._stepped[id(parameters[0])] = parameters

    def note_backward(self) -> None:
        if self._stepped and self._are_cleared is not False:
            self._are_cleared = all(each.grad is None for group in self._stepped.values() for each in group)
        self._stepped.clear()

    def spent(self) -> set[int]:
        """The ids of parameters that were stepped, if the script has always cleared those before its next backward."""
        return {id(each) for group in self._stepped.values() for each in group} if self._are_cleared else set()
