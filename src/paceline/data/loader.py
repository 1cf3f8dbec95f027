"""The loader that `prepare` returns."""

import atexit
import itertools
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from typing import Any
from weakref import WeakSet

import torch
from torch.utils.data import DataLoader, IterableDataset

from paceline.config.clock import clock
from paceline.config.errors import PacelineError, require_same
from paceline.config.sites import warn
from paceline.data import dealing, inspection
from paceline.data.indexed import IndexedReader
from paceline.data.loops import Loop, Loops
from paceline.data.progress import Pass, Progress
from paceline.data.reading import Loaded, Reading, Workers, flag_last
from paceline.data.replay import Record, Replay
from paceline.data.shares import even_sizes
from paceline.data.streamed import StreamedReader, is_opaque
from paceline.runtime import stateful
from paceline.runtime.generators import derive_seed
from paceline.runtime.team import Team
from paceline.tensors import nested

_START = "the start of a loop over a prepared loader"
_open_loops: WeakSet[Generator[Any, None, None]] = WeakSet()


@atexit.register
def _end_open_loops() -> None:
    """Python would end them only when the modules that this takes are gone."""
    for loop in list(_open_loops):
        with suppress(ValueError):  # another thread is running it
            loop.close()


@dataclass(frozen=True)
class LoaderOptions:
    split: bool | None
    split_batches: bool
    dispatch_batches: bool
    collate_whole: bool
    device: torch.device | None


class PreparedLoader(DataLoader[Any]):
    """Yields this process's share of each batch. Every other attribute is that of the original loader."""

    def __init__(
        self,
        loader: DataLoader[Any],
        options: LoaderOptions,
        team: Team,
        loops: Loops,
        needs_last: Callable[[], bool],
    ) -> None:
        self.original = loader
        self._loop: Loop | None = None
        self._options, self._team, self._loops, self._needs_last = options, team, loops, needs_last
        self._is_stream = isinstance(loader.dataset, IterableDataset) or is_opaque(loader)
        self.is_presplit = False
        reports = team.whole.exchange_result("prepare of a loader", self._inspect)
        require_same(
            "the data of a loader",
            reports,
            "An unseeded random_split or shuffle does this, and mixes validation data into training. Call "
            "paceline.set_seed, or make the Accelerator, before the data. If each process has data of its own, "
            "use prepare_data_loader(loader, split=False).",
        )
        self._is_global = options.split_batches and not self.is_presplit
        self._reading = self._plan_reading()
        self._takers = 1 if self._is_global or self.is_presplit else team.size
        self._deals_keys = not self._is_stream and not options.dispatch_batches
        self._reader: IndexedReader | StreamedReader | None = None
        self._reader_loads = 0
        self.identity = inspection.identity(loader, team.size if self.is_presplit else None)
        self.origin = inspection.origin(loader)
        self.progress = Progress(loader, loops, team.streams)
        if self._is_global and team.whole.rank == 0 and (size := self._batch_size() or team.size) < team.size:
            warn(
                f"A batch of {size} leaves {team.size - size} of {team.size} processes idle. The result is the "
                "same; a larger batch would be faster."
            )

    def __getattr__(self, name: str) -> Any:
        if name == "original" or name.startswith("_DataLoader__"):
            raise AttributeError(name)
        return getattr(self.original, name)

    def __len__(self) -> int:
        batches = len(self.original)
        return batches // self._takers if self.original.drop_last else -(-batches // self._takers)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        _open_loops.add(batches := self._batches())
        next(batches)  # starts the pass now, as a DataLoader does
        return batches

    @property
    def epoch(self) -> int:
        """How many passes have run to their end. In a run with an optimizer, how many training passes are over."""
        return self.progress.epoch

    @property
    def resumes_at(self) -> int:
        """The number of the batch that a new loop begins with: 0, unless it goes on from a checkpoint."""
        return self.progress.resumes_at // self._takers

    @property
    def share_size(self) -> int:
        """The real samples in the batch that this process was last given: 0 if it is filler."""
        if self._loop is None:
            return 0
        self._loop.minds_filler |= self._loop.is_open
        return self._loop.shares[-1].sizes[self._team.rank]

    def set_epoch(self, epoch: int) -> None:
        """Set `epoch`, and pass it on to a sampler or dataset that takes it."""
        self.progress.set_epoch(epoch)
        for part in (self.original.dataset, *inspection.samplers(self.original)):
            if hasattr(part, "set_epoch"):
                part.set_epoch(epoch)

    @property
    def total_batch_size(self) -> int | None:
        """That of all processes together."""
        size = self._batch_size()
        return size and size * (1 if self._is_global else self._team.size)

    def describe_batch(self) -> str:
        size, processes = self._batch_size(), self._team.size
        if size is None:
            return "batches as the loader makes them"
        shares = even_sizes(size, processes) if self._is_global else (size,) * processes
        if processes == 1:
            return f"global batch {size}"
        detail = " + ".join(map(str, shares)) if processes <= 8 else f"at most {shares[0]} a process"
        return f"global batch {sum(shares)} ({detail})"

    def _inspect(self) -> str:
        options = self._options
        by_rank = inspection.is_split_by_rank(self.original, self._team.size)
        self.is_presplit = by_rank or options.split is False
        if by_rank and options.split:
            raise PacelineError("split=True, but the loader's sampler already splits by rank. Remove one.")
        if self.is_presplit and options.dispatch_batches:
            raise PacelineError("dispatch_batches reads one process's data, but this loader is already split.")
        if self.is_presplit:
            return "already split"
        return "read by the main process" if options.dispatch_batches else inspection.summary(self.original)

    def _plan_reading(self) -> Reading:
        options, loader, team = self._options, self.original, self._team
        ready_made = loader.batch_sampler is None or is_opaque(loader)
        whole = options.dispatch_batches or (self._is_global and (options.collate_whole or ready_made))
        common = not self.is_presplit
        uncertain = self._is_stream or not inspection.has_plain_samplers(loader)
        return Reading(
            rank=team.rank,
            parts=team.size if self._is_global and not whole else 1,
            common=common,
            whole=whole,
            marked=common and uncertain and team.size > 1 and not options.dispatch_batches,
        )

    def _deal(self, items: Iterator[Loaded]) -> Iterator[dealing.Dealt]:
        team = self._team
        if self._is_stream and self._needs_last():
            items = (item._replace(is_last=is_last) for item, is_last in flag_last(items))
        if self.is_presplit or (not self._is_global and self._deals_keys):
            return dealing.side_by_side(team, items)
        if self._options.dispatch_batches:
            items = dealing.from_main(team, items)
        elif self._reading.marked:
            items = dealing.checked(team, items)
        if self._is_global:
            return dealing.divided(team, items, self._reading.whole)
        dealt = dealing.in_turn(team, items, self.original.drop_last)
        if self.original.drop_last and self._needs_last():  # the last batch read may be in a dropped round
            return (item._replace(is_last=is_last) for item, is_last in flag_last(dealt))
        return dealt

    def _batches(self) -> Generator[Any, None, None]:
        """None, once the pass has started, and then its batches. A `load_state` moves it to the checkpoint's place."""
        has_started = False
        while True:
            loads = self.progress.loads
            with closing(self._pass()) as batches:
                for batch in itertools.islice(batches, has_started, None):
                    yield batch
                    if self.progress.loads != loads:
                        break
                else:
                    return
            has_started = True

    def _pass(self) -> Generator[Any, None, None]:
        device, streams = self._options.device, self._team.streams
        with clock.data:
            current, dealt = self._start()
        is_resumed, is_complete = current.is_resumed, False
        with ExitStack() as stack:
            stack.callback(lambda: self._loops.end(current.loop, is_complete, current.is_trained))
            if is_resumed:
                streams.resume_loop()
            else:
                yield None
                streams.enter_loop(current.replay.record.seed)
            stack.callback(streams.leave_loop)
            if is_resumed:
                streams.awaited.discard(self.progress)
                yield None
            for batch, share, is_last in clock.loading(dealt, self.original.num_workers):
                batch = batch if device is None else nested.to_device(batch, device, self.original.pin_memory)
                self._loop = current.loop
                self._loops.deliver(current.loop, share, batch, is_last)
                current.advance()
                yield batch
            is_complete = True
            self.progress.complete(current)

    def _start(self) -> tuple[Pass, Iterator[dealing.Dealt]]:
        team, loader, progress = self._team, self.original, self.progress
        team.share_randomness(_START)
        if generators := inspection.generators(loader):
            states = team.whole.exchange(_START, list(map(stateful.state_of, generators)))[0]
            for generator, state in zip(generators, states, strict=True):
                stateful.load_into(generator, state)
        record, is_resumed = progress.next_record()
        if not is_resumed:
            # Starting most loaders moves the shared stream on. The rest need another reason for a new seed.
            stands_still = loader.generator is not None or loader.persistent_workers or is_opaque(loader)
            record.seed = derive_seed(team.streams.shared_seed(), record.number * stands_still)
        if self._reader is None or is_resumed or self._reader_loads != progress.loads:
            self._reader, self._reader_loads = self._new_reader(record), progress.loads
        draws_apart = self._is_stream and self.is_presplit
        replay = Replay(record, team.streams, generators, team.rank if draws_apart else None)
        items: Iterator[Loaded] = iter(())
        if team.rank == 0 or not self._options.dispatch_batches:
            with replay.starting():
                progress.note_workers_seed()
                items = self._reader.start(replay)
        current = Pass(replay, self._loops.begin(self._options), self._takers, is_resumed)
        progress.begin(current)
        return current, self._deal(items)

    def _new_reader(self, record: Record) -> IndexedReader | StreamedReader:
        generator = None
        if record.workers_seed is not None:
            stateful.load_into(generator := torch.Generator(), record.workers_seed)
        parts = (
            self.original,
            self._reading,
            Workers(self._team.signals.shield, generator),
            self._team.streams.device,
        )
        return (
            StreamedReader(*parts)
            if self._is_stream
            else IndexedReader(*parts, self._takers if self._deals_keys else 1)
        )

    def _batch_size(self) -> int | None:
        size: int | None = getattr(self.original.batch_sampler, "batch_size", None)
        return size
