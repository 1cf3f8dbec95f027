"""Where a stream with a `state_dict` stood after a batch, so that a resumed run need not read it from the start."""

import pickle
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from paceline.data.reading import taken_once
from paceline.runtime import generators
from paceline.tensors.fingerprint import fingerprint

_BYTES_A_BATCH = 64 * 1024  # a larger state is copied less often, and the batches since are read again


class Bookmark(NamedTuple):
    worker: int
    batches: int
    """How many batches this worker had made."""
    is_done: bool
    random: generators.Snapshot
    pickled: bytes
    """The `state_dict`, frozen. A checkpoint gets the values, never these bytes."""

    def state(self) -> Any:
        return pickle.loads(self.pickled)

    def stored(self) -> dict[str, Any]:
        return {**dict(zip(self._fields[:-1], self, strict=False)), "state": self.state()}

    @classmethod
    def from_stored(cls, fields: dict[str, Any]) -> "Bookmark":
        return cls(**{name: fields[name] for name in cls._fields[:-1]}, pickled=pickle.dumps(fields["state"]))

    @property
    def next_due(self) -> int:
        return self.batches + 1 + len(self.pickled) // _BYTES_A_BATCH


def take(stream: Any, worker: int, batches: int, is_done: bool, device: torch.device | None) -> Bookmark | None:
    """None if the stream cannot give its state. It is then resumed from an earlier bookmark, or from its start."""
    try:
        pickled = pickle.dumps(stream.state_dict())
    except (NotImplementedError, pickle.PicklingError, TypeError, AttributeError):
        return None
    return Bookmark(worker, batches, is_done, generators.snapshot(device), pickled)


def reopen(stream: Any, bookmark: Bookmark) -> Iterator[Any]:
    """The samples after the bookmark."""
    unset = [name for name, value in getattr(stream, "__dict__", {}).items() if value is None]
    state = bookmark.state()
    stream.load_state_dict(state)

    def forgetting(samples: Iterator[Any]) -> Iterator[Any]:
        try:
            yield from samples
        finally:  # Hugging Face's streams keep the state that they are given, and would begin every epoch there
            for name in unset:
                if getattr(stream, name, None) is state and fingerprint(state) == fingerprint(bookmark.state()):
                    setattr(stream, name, None)

    return forgetting(taken_once(iter(() if bookmark.is_done else stream)))
