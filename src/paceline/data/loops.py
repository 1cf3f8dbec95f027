"""Which batches the script is working on, so that a loss or a result can be traced to its share."""

import itertools
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from paceline.config import internals
from paceline.config.errors import PacelineError
from paceline.data.shares import Layout, Share
from paceline.tensors import nested

T = TypeVar("T")

_REMEMBERED = 32  # ended loops, so that a script which prepares a loader each epoch does not grow


@dataclass(eq=False)
class Loop:
    """One pass over a prepared loader."""

    owner: object
    time: int
    previous_time: int = 0
    shares: list[Share] = field(default_factory=list)
    tally: Counter[Share] = field(default_factory=Counter)
    is_open: bool = True
    is_complete: bool = False
    at_last_batch: bool = False
    was_used: bool = False
    """Trained on, or gathered."""
    is_spent: bool = False
    """Used before a later loop began, and so an unlikely source of the results now gathered."""
    is_trained: bool = False
    batch_is_used: bool = False
    """Its latest batch has been trained on or evaluated."""
    ended_at: int = 0
    was_outlived: bool = False
    """Dropped because a loop beside it ran out, as in a `zip`."""
    was_told_to_stop: bool = False
    minds_filler: bool = False
    """The script has read its `share_size`, or joined its results in a way that leaves filler out."""
    is_gathered_in_order: bool | None = None
    """How the drop-in first joined its samples after its end: in the order of the data, or rank by rank."""

    def whole(self) -> Layout:
        return Layout(self.shares, self.tally)


class Loops:
    def __init__(self, rank: int) -> None:
        self.is_stopping = False
        """Whether the script has seen `should_stop` turn true."""
        self.has_optimizer = False
        self.trainings = 0
        """How many backward calls and optimizer steps there have been."""
        self.rank = rank
        self._moved_on_at = self._epoch_ended_at = 0
        self._clock = itertools.count(1)
        self._loops: list[Loop] = []  # the latest to deliver, to end or to be trained on comes last
        self._origins = WeakIdKeyDictionary()
        self._forwarded: list[Share] = []
        self._in_forward: Share | None = None

    def begin(self, owner: object) -> Loop:
        kept = [loop for loop in self._loops if not loop.is_open and loop.owner is not owner][-_REMEMBERED:]
        self._loops = [loop for loop in self._loops if loop.is_open or loop in kept]
        for loop in self._loops:
            loop.is_spent = loop.was_used
        self.note_moving_on()
        return Loop(owner, next(self._clock))

    def deliver(self, loop: Loop, share: Share, batch: Any, is_last: bool) -> None:
        loop.previous_time, loop.time = loop.time, next(self._clock)
        loop.shares.append(share)
        loop.tally[share] += 1
        loop.at_last_batch, loop.batch_is_used = is_last, False
        self._make_latest(loop)
        self._forwarded.clear()
        self._in_forward = None
        for tensor in nested.tensors(batch):
            self._origins[tensor] = share

    def note_training(self) -> None:
        self.trainings += 1
        for loop in self._loops:
            if loop.is_open:
                loop.is_trained = loop.batch_is_used = True

    def note_moving_on(self) -> None:
        """The script has done something that shows any loop that it left to be finished."""
        self._moved_on_at = next(self._clock)

    def was_just_left(self, loop: Loop) -> bool:
        return loop.ended_at > self._moved_on_at and not loop.was_outlived

    def end(self, loop: Loop, is_complete: bool, is_training: bool = False) -> None:
        loop.is_open, loop.is_complete, loop.ended_at = False, is_complete, next(self._clock)
        loop.was_outlived = self._epoch_ended_at > max(loop.time, self._moved_on_at)
        loop.was_told_to_stop = self.is_stopping and not loop.was_outlived
        if is_complete and is_training:
            self._epoch_ended_at = loop.ended_at
        self._in_forward = None
        if loop.shares:
            self._make_latest(loop)

    def running(self) -> list[Loop]:
        """The innermost open loop, last, with any that advance beside it as in a `zip`."""
        loops = sorted((loop for loop in self._loops if loop.is_open), key=lambda loop: loop.time)
        return [loop for loop in loops if loop.time > loops[-1].previous_time]

    def just_ended(self) -> list[Loop]:
        """If a loop has ended since the last batch, all ended loops, the latest first."""
        if self._loops and not self._loops[-1].is_open:
            return [loop for loop in reversed(self._loops) if not loop.is_open]
        return []

    @property
    def at_last_batch(self) -> bool:
        return any(loop.at_last_batch for loop in self.running())

    def take_last_batch(self) -> bool:
        """Whether a running loader is at its last batch. True once for that batch."""
        loops = [loop for loop in self.running() if loop.at_last_batch]
        for loop in loops:
            loop.at_last_batch = False
        return bool(loops)

    def origin(self, value: Any) -> Share | None:
        """The share of the batch that `value` holds a tensor of."""
        for tensor in nested.tensors(value):
            share: Share | None = self._origins.get(tensor) or self._origins.get(internals.view_base(tensor))
            if share is not None:
                return share
        return None

    def copy_of(self, batch: T) -> T:
        """One that may be changed in place, and still belongs to its share."""
        share, copy = self.origin(batch), nested.map_tensors(Tensor.clone, batch)
        for tensor in nested.tensors(copy) if share else ():
            self._origins[tensor] = share
        return copy  # type: ignore[no-any-return]

    def note_forward(self, inputs: Any, with_gradients: bool) -> None:
        # Inputs name their batch even if the script read ahead of it, or kept it past the loop.
        self._in_forward = self.origin(inputs)
        if self._in_forward is not None and not with_gradients and self._loops:
            self._loops[-1].batch_is_used = True
        if with_gradients and self._in_forward is not None and self._in_forward not in self._forwarded:
            self._forwarded.append(self._in_forward)

    def forward_is_real(self) -> bool:
        return self.is_real(self._in_forward or self._running_share())

    def take_share_of_loss(self) -> Share | None:
        forwarded, self._forwarded = self._forwarded, []
        for loop in self.running():
            loop.was_used = True
            self._make_latest(loop)
        return self._common(forwarded) or self._running_share()

    def share_of(self, result: Any) -> Share | None:
        """The share of the batch that a result most likely belongs to."""
        return self.origin(result) or (None if self.just_ended() else self._running_share())

    def is_real(self, share: Share | None) -> bool:
        return share is None or not share.is_filler(self.rank)

    def mind_filler(self) -> None:
        for loop in self.just_ended()[:1] or self.running():
            loop.minds_filler = True

    def require_no_filler_in_totals(self) -> None:
        """After a loop, filler can no longer be taken out of what the script has added up."""
        ended = next(iter(self.just_ended()), None)
        if (
            ended
            and not ended.minds_filler
            and any(each.sizes[self.rank] < each.held[self.rank] for each in ended.tally)
        ):
            raise PacelineError(
                "reduce follows a loop in which this process ran filler, so a total of that loop has samples too "
                "many. Call reduce inside the loop, or gather_for_metrics on each sample's value. For a value that "
                "is no such total, use gather."
            )

    def _running_share(self) -> Share | None:
        return self._common(loop.shares[-1] for loop in self.running())

    def _common(self, shares: Iterable[Share]) -> Share | None:
        shares = list(shares)
        if len({self.is_real(share) for share in shares}) > 1:
            raise PacelineError(
                f"Batches of {' and '.join(str(sum(share.sizes)) for share in shares)} samples are in use together, "
                "and one is too small to give this process a sample, so its results cannot be told from filler. "
                "Use drop_last=True, larger batches or fewer processes."
            )
        return shares[-1] if shares else None

    def _make_latest(self, loop: Loop) -> None:
        if not self._loops or self._loops[-1] is not loop:
            self._loops = [*(other for other in self._loops if other is not loop), loop]
