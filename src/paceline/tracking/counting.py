"""How far a loop over a loader has come, as each kind of loader knows it."""

from typing import Any


class Count:
    """Of any iterable. Make it just after the loop's `iter`."""

    unit = "batches"

    def __init__(self, loader: Any) -> None:
        self._loader, self._taken = loader, 0
        try:
            self.total: int | None = len(loader)
        except TypeError:  # a DataLoader has `__len__` even where its stream has none
            self.total = None

    def take(self) -> tuple[int, int]:
        """For the batch that has just come: its number in the whole pass, from 1, and its size in `unit`."""
        self._taken += 1
        return self._taken, 1


class _PreparedCount(Count):
    unit = "samples"

    def __init__(self, loader: Any) -> None:
        super().__init__(loader)
        self._follow()

    def _follow(self) -> None:
        # The pass is kept, since an evaluation on the same loader becomes its latest.
        self._pass, self._loads = self._loader.progress._latest, self._loader.progress.loads

    def take(self) -> tuple[int, int]:
        if self._loads != self._loader.progress.loads:
            self._follow()
        current = self._pass
        return current.replay.record.position // current.stride, sum(current.loop.shares[-1].sizes)


class _DropInCount(Count):
    """The drop-in's loader pads its last batch, and does not always know a batch's true size."""

    def __init__(self, loader: Any) -> None:
        super().__init__(loader)
        self._size, self._skipped = loader.total_batch_size, 0
        self.unit = "samples" if self._size else "batches"
        self.total = None if self.total is None else self.total + loader.skip_batches

    def take(self) -> tuple[int, int]:
        if not self._taken:  # its pass begins only with the first batch
            self._skipped = self._loader._order.current["position"] - 1
        return self._skipped + super().take()[0], self._size or 1


def count_of(loader: Any) -> Count:
    """The loaders' classes are on this layer and above it, so they are known by their attributes."""
    if hasattr(type(loader), "share_size"):
        return _PreparedCount(loader)
    return _DropInCount(loader) if hasattr(loader, "resumes_itself") else Count(loader)
