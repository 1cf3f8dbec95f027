"""How far a run has come through one loader, and where a checkpoint says to go on."""

import pickle
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from paceline.config.sites import warn
from paceline.data import bookmarks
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
    is_resumed: bool
    is_counted: bool = False

    def advance(self) -> None:
        record, ahead = self.replay.record, self.replay.bookmarks
        while ahead and ahead[0][0] <= record.position:
            bookmark = ahead.popleft()[1]
            record.bookmarks[bookmark.worker] = bookmark
        record.position += self.stride

    @property
    def is_trained(self) -> bool:
        return self.loop.is_trained or self.replay.record.is_trained

    def record(self, may_train: bool) -> Record:
        """The record to resume from. A batch that is yet to be trained on comes again."""
        record, loop = self.replay.record, self.loop
        is_training = self.is_trained or (may_train and record.position == self.stride)
        position = record.position - self.stride * bool(is_training and loop.shares and not loop.batch_is_used)
        passed = {bookmark.worker: bookmark for at, bookmark in self.replay.bookmarks if at <= position}
        return replace(record, position=position, bookmarks=record.bookmarks | passed, is_trained=self.is_trained)


class Progress:
    def __init__(self, loader: DataLoader[Any], loops: Loops, streams: RandomStreams) -> None:
        self.loads = 0
        """Raised by each checkpoint that is loaded, so that a running loop can follow it."""
        self.attributes = Attributes(loader)
        self._loader, self._loops, self._streams = loader, loops, streams
        self._passes = self._ended = self._ended_training = 0
        self._starts_over = False
        self._workers_seed: Any = None
        self._latest: Pass | None = None
        self._outer: Pass | None = None
        """The training pass before the latest."""
        self._loaded: Record | None = None
        self._loaded_attributes: Any = None
        self._trainings_at_load = 0

    @property
    def epoch(self) -> int:
        self._count_left_passes()
        return self._ended_training if self._loops.has_optimizer else self._ended

    @property
    def resumes_at(self) -> int:
        loaded = self._pending()
        return loaded.position if loaded is not None and _goes_on(loaded) else 0

    def set_epoch(self, epoch: int) -> None:
        if epoch != self.epoch:
            self._drop_loaded()
            if self._latest is not None:
                self._latest.is_counted = True
        self._ended = self._ended_training = epoch

    def next_record(self) -> tuple[Record, bool]:
        """The record for a pass that begins now, and whether it goes on from a checkpoint."""
        loaded = self._pending()
        self._count_left_passes(is_starting_over=loaded is None)
        if loaded is None:
            self._drop_loaded()
            self._outer = self._latest if self._latest is not None and self._latest.is_trained else self._outer
        elif _goes_on(loaded):
            self.attributes.restore(loaded.attributes)
            return replace(loaded, snapshots=dict(loaded.snapshots), bookmarks=dict(loaded.bookmarks)), True
        self._passes += loaded is None
        return Record(self._passes - 1, 0, self.attributes.changes(), self._workers_seed), False

    def note_workers_seed(self) -> None:
        """Call just before the loader draws the seed of its workers."""
        if self._loader.persistent_workers and self._workers_seed is None:
            self._workers_seed = (self._loader.generator or torch.default_generator).get_state().numpy()

    def begin(self, current: Pass) -> None:
        self._latest = current
        if current.is_resumed:
            self.attributes.restore_torch_generators(self._loaded_attributes)

    def complete(self, current: Pass) -> None:
        self._ended += 1
        self._ended_training += current.is_trained and not current.is_counted
        current.is_counted = True
        if current.is_resumed:
            self._streams.loaded = None
            self._drop_loaded()
            if current.is_trained and current.loop.shares and not current.loop.is_trained:
                warn(
                    f"The {len(current.loop.shares)} batches that were left of the checkpoint's epoch went to a loop "
                    "that did not train on them. Put such a loop before load_state, or under torch.no_grad()."
                )

    def state(self) -> dict[str, Any]:
        """The keys are part of the checkpoint format."""
        self._count_left_passes()
        record, current, loops = self._pending(), self._current(), self._loops
        attributes = self._loaded_attributes
        if record is None:
            may_train = loops.has_optimizer and bool(self._ended_training or not loops.trainings)
            record = None if current is None else current.record(may_train)
            attributes = self.attributes.changes(only_generators=record is not None)
        frozen = bookmarks.frozen_state(self._loader.dataset) if record is None and self._stream_has_state() else None
        return {
            "passes": self._passes,
            "ended": self._ended,
            "ended_training": self._ended_training,
            "starts_over": self._starts_over,
            "workers_seed": self._workers_seed,
            "attributes": attributes,
            "stream": pickle.loads(frozen) if frozen else None,
            "pass": record and vars(record) | {"bookmarks": [each.stored() for each in record.bookmarks.values()]},
        }

    def load(self, state: dict[str, Any]) -> None:
        running = self._current()
        self._drop_loaded()
        self._passes, self._ended, self._ended_training = state["passes"], state["ended"], state["ended_training"]
        self._starts_over, self._workers_seed = state["starts_over"], state["workers_seed"]
        record = None
        if state["pass"] is not None:
            marks = {each["worker"]: Bookmark.from_stored(each) for each in state["pass"]["bookmarks"]}
            record = Record(**state["pass"] | {"bookmarks": marks})
            if running is not None and running.loop.is_open and _is_same_place(running, record):
                return  # such as an iterator that both runs took one example from, and keep
        self._latest = self._outer = None
        self._loaded, self._loaded_attributes = record, state["attributes"]
        self._trainings_at_load = self._loops.trainings
        self.loads += 1
        if record is None:
            self.attributes.restore(state["attributes"])
            if state["stream"] is not None and self._stream_has_state():
                bookmarks.load_state(self._loader.dataset, state["stream"])()
        else:
            self.attributes.restore_torch_generators(state["attributes"])
            if record.is_trained:
                self._streams.awaited.add(self)

    def _stream_has_state(self) -> bool:
        """Whether this process's stream has been read, and can say what it carries into the next pass."""
        stream = self._loader.dataset
        is_read_here = isinstance(stream, IterableDataset) and self._loader.num_workers == 0
        return is_read_here and self._passes > 0 and bookmarks.can_resume(stream)

    def _pending(self) -> Record | None:
        """The checkpoint's pass, while it is still to be resumed."""
        loaded, latest = self._loaded, self._latest
        if loaded is None or not loaded.is_trained:  # a validation that training has overtaken is not resumed
            return loaded if latest is None and self._loops.trainings == self._trainings_at_load else None
        # A look at one batch does not use it up.
        return None if latest is not None and (latest.loop.is_trained or latest.loop.was_outlived) else loaded

    def _drop_loaded(self) -> None:
        self._loaded = None
        self._streams.awaited.discard(self)

    def _count_left_passes(self, is_starting_over: bool = False) -> None:
        """A training pass that the script has left for good was an epoch, however short."""
        current = None if is_starting_over else self._current()
        for each in (self._outer, self._latest) if self._pending() is None else ():
            if each is not None and each is not current and each.is_trained and not each.loop.is_open:
                self._starts_over |= not each.loop.is_complete
                self._ended_training += not each.is_counted
                each.is_counted = True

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


def _goes_on(loaded: Record) -> bool:
    """An evaluation on the training data wants all of it."""
    return torch.is_grad_enabled() or not (loaded.is_trained and loaded.began_with_gradients)


def _is_same_place(running: Pass, record: Record) -> bool:
    own = running.replay.record
    is_same = (own.number, own.position, own.first_mark) == (record.number, record.position, record.first_mark)
    return is_same and not running.loop.is_trained
