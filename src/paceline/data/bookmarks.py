"""Where a stream with a `state_dict` stood after a batch, so that a resumed run need not read it from the start."""

import itertools
import pickle
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from paceline.config import internals
from paceline.data.reading import taken_once
from paceline.runtime import generators, stateful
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


def can_resume(stream: Any) -> bool:
    return stateful.has_state_dict(stream) and not internals.has_shuffle_buffer(stream)


def frozen_state(stream: Any) -> bytes | None:
    """None if the stream cannot give its state. It is then read again from an earlier bookmark, or its start."""
    try:
        return pickle.dumps(stream.state_dict())
    except Exception:  # a run that never saves must not fail for it
        return None


def take(stream: Any, worker: int, batches: int, is_done: bool, device: torch.device | None) -> Bookmark | None:
    pickled = frozen_state(stream)
    return None if pickled is None else Bookmark(worker, batches, is_done, generators.snapshot(device), pickled)


def load_state(stream: Any, state: Any) -> Callable[[], None]:
    """Returns what makes a stream forget it: Hugging Face's keep the state, and would begin every epoch there."""
    unset = [name for name, value in getattr(stream, "__dict__", {}).items() if value is None]
    as_given = fingerprint(state)
    stream.load_state_dict(state)

    def forget() -> None:
        for name in unset:
            if getattr(stream, name, None) is state and fingerprint(state) == as_given:
                setattr(stream, name, None)

    return forget


def reopen(stream: Any, bookmark: Bookmark) -> Iterator[Any]:
    """The samples after the bookmark."""
    forget = load_state(stream, bookmark.state())

    def forgetting(samples: Iterator[Any]) -> Iterator[Any]:
        try:
            yield from samples
        finally:
            forget()

    return forgetting(taken_once(iter(() if bookmark.is_done else stream)))


def or_from_the_start(samples: Iterator[Any], stream: Any) -> Iterator[Any]:
    """Given the state from an epoch's end, some streams first finish that epoch, with nothing."""
    samples = taken_once(samples)
    first = list(itertools.islice(samples, 1))
    yield from itertools.chain(first, samples) if first else taken_once(iter(stream))
