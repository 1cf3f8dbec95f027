"""How far a run has come through one loader, and where a checkpoint says to go on."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils.data import DataLoader

from paceline.data.attributes import Attributes
from paceline.data.bookmarks import Bookmark
from paceline.data.loops import Loop, Loops
from paceline.data.replay import Record, Replay
from paceline.runtime.streams import RandomStreams


@dataclass
class Pass:
    replay: Replay
    loop: Loop
    stride: int
    """How many of the loader's batches one turn of the loop takes."""

    def advance(self) -> None:
        record, bookmarks = self.replay.record, self.replay.bookmarks
        while bookmarks and bookmarks[0][0] <= record.position:
            bookmark = bookmarks.popleft()[1]
            record.bookmarks[bookmark.worker] = bookmark
        record.position += self.stride

    @property
    def is_trained(self) -> bool:
        return self.loop.is_trained or self.replay.record.is_trained

    def record(self, has_optimizer: bool) -> Record:
        """The record to resume from. A batch that is yet to be trained on comes again."""
        record, loop = self.replay.record, self.loop
        is_training = self.is_trained or (has_optimizer and record.position == self.stride)
        position = record.position - self.stride * bool(is_training and loop.shares and not loop.batch_is_trained)
        passed = {bookmark.worker: bookmark for at, bookmark in self.replay.bookmarks if at <= position}
        return replace(record, position=position, bookmarks=record.bookmarks | passed, is_trained=self.is_trained)


class Progress:
    def __init__(self, loader: DataLoader[Any], loops: Loops, streams: RandomStreams) -> None:
        self.loads = 0
        """Raised by each checkpoint that is loaded, so that a running loop can follow it."""
        self.attributes = Attributes(loader)
        self._loader, self._loops, self._streams = loader, loops, streams
        self._passes = self._ended = self._ended_training = 0
        self._is_trained_on = self._starts_over = False
        self._workers_seed: Any = None
        self._latest: Pass | None = None
        self._outer: Pass | None = None
        self._loaded: Record | None = None
        self._loaded_attributes: Any = None

    @property
    def epoch(self) -> int:
        is_trained_on = self._is_trained_on or (self._latest is not None and self._latest.is_trained)
        return self._ended_training if is_trained_on else self._ended

    def set_epoch(self, epoch: int) -> None:
        if epoch != self.epoch:
            self._drop_loaded()
        self._ended = self._ended_training = epoch

    def next_record(self) -> tuple[Record, bool]:
        """The record for a pass that begins now, and whether it goes on from a checkpoint."""
        latest, loaded = self._latest, self._pending()
        if latest is not None and latest.is_trained and loaded is None:
            self._is_trained_on = True
            self._starts_over |= not (latest.loop.is_open or latest.loop.is_complete)
            self._outer = latest
        if loaded is None:
            self._drop_loaded()
            self._passes += 1
            return Record(self._passes - 1, 0, self.attributes.changes(), self._workers_seed), False
        self.attributes.restore(loaded.attributes)
        return replace(loaded, snapshots=dict(loaded.snapshots), bookmarks=dict(loaded.bookmarks)), True

    def note_workers_seed(self) -> None:
        """Call just before the loader draws the seed of its workers."""
        if self._loader.persistent_workers and self._workers_seed is None:
            self._workers_seed = (self._loader.generator or torch.default_generator).get_state().numpy()

    def begin(self, current: Pass, is_resumed: bool) -> None:
        self._latest = current
        if is_resumed:
            self.attributes.restore_torch_generators(self._loaded_attributes)

    def complete(self, current: Pass) -> None:
        self._ended += 1
        self._ended_training += current.is_trained
        self._is_trained_on |= current.is_trained
        if self._loaded is not None:
            self._streams.loaded = None
            self._drop_loaded()

    def state(self, has_optimizer: bool) -> dict[str, Any]:
        """The keys are part of the checkpoint format."""
        record, current = self._pending(), self._current()
        attributes = self._loaded_attributes
        if record is None:
            record = None if current is None else current.record(has_optimizer)
            attributes = self.attributes.changes(only_generators=record is not None)
        return {
            "passes": self._passes,
            "ended": self._ended,
            "ended_training": self._ended_training,
            "is_trained_on": self._is_trained_on or (self._latest is not None and self._latest.is_trained),
            "starts_over": self._starts_over,
            "workers_seed": self._workers_seed,
            "attributes": attributes,
            "pass": record and vars(record) | {"bookmarks": [each.stored() for each in record.bookmarks.values()]},
        }

    def load(self, state: dict[str, Any]) -> None:
        running = self._current()
        self._drop_loaded()
        self._passes, self._ended, self._ended_training = state["passes"], state["ended"], state["ended_training"]
        self._is_trained_on, self._starts_over = state["is_trained_on"], state["starts_over"]
        self._workers_seed = state["workers_seed"]
        record = None
        if state["pass"] is not None:
            bookmarks = {each["worker"]: Bookmark.from_stored(each) for each in state["pass"]["bookmarks"]}
            record = Record(**state["pass"] | {"bookmarks": bookmarks})
            if running is not None and running.loop.is_open and _is_same_place(running, record):
                return  # such as an iterator that both runs took one example from, and keep
        self._latest = self._outer = None
        self._loaded, self._loaded_attributes = record, state["attributes"]
        self.loads += 1
        if record is None:
            self.attributes.restore(state["attributes"])
        else:
            self.attributes.restore_torch_generators(state["attributes"])
            self._streams.awaited.add(self)

    def _pending(self) -> Record | None:
        """The checkpoint's pass, while it is still to be resumed. A look at one batch does not use it up."""
        loaded, latest = self._loaded, self._latest
        if loaded is None or latest is None:
            return loaded
        return loaded if loaded.is_trained and not (latest.loop.is_trained or latest.loop.was_outlived) else None

    def _drop_loaded(self) -> None:
        self._loaded = None
        self._streams.awaited.discard(self)

    def _current(self) -> Pass | None:
        """The pass that a checkpoint written now would go on with."""
        latest, outer = self._latest, self._outer
        if latest is None:
            return None
        if not latest.is_trained and outer is not None and outer.loop.is_open:  # an evaluation within training
            return outer
        loop = latest.loop
        # A `break` just before a save ends the run, unless the script is known to cut every epoch short.
        ends_run = latest.is_trained and not self._starts_over and self._loops.was_just_left(loop)
        return latest if loop.is_open or (not loop.is_complete and (loop.was_told_to_stop or ends_run)) else None


def _is_same_place(running: Pass, record: Record) -> bool:
    own = running.replay.record
    is_same = (own.number, own.position, own.first_mark) == (record.number, record.position, record.first_mark)
    return is_same and not running.loop.is_trained
