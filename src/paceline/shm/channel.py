"""Rounds over a shared segment: each process fills its slot, all meet, and each reads the others' slots.

Rounds alternate between two sets of slots. Nobody can start round k + 2 before all have met in round k + 1,
which they do only after reading round k, so one meeting a round is enough.

Each time a set comes round, its slots change hands. A process then writes to memory that it has just read and
still has in its cache, which on two processes is up to 1.7 times faster than taking its own slot back.
"""

import struct
import time
import zlib
from collections.abc import Iterator
from functools import lru_cache
from itertools import accumulate

import torch
from torch import Tensor

from paceline.config.clock import clock
from paceline.config.errors import OUT_OF_MEMORY, PacelineError, PeerLostError, disagreement, name_processes
from paceline.config.sites import call_site
from paceline.shm import semaphore
from paceline.shm.segment import Segment

_CALL_BYTES = 128
_SITE_BYTES = 1024
_FAILURE_BYTES = 4096
_PROGRESS = struct.Struct("q56x")  # a cache line for each process
_NAP_SECONDS = 0.05
_PAGE = 4096
_MESSAGE = b"\t"


def _slot_bytes(size: int) -> int:
    return max(32, 1024 // max(size, 2)) * _PAGE


def _offsets(size: int) -> list[int]:
    """Where the semaphores, progress counters, calls, slots and end lie. The failure note comes first."""
    lengths = [
        _FAILURE_BYTES,
        2 * size * semaphore.SIZE,
        size * _PROGRESS.size,
        2 * size * _CALL_BYTES,
        2 * size * _slot_bytes(size),
    ]
    return list(accumulate(lengths))


def segment_bytes(size: int) -> int:
    return _offsets(size)[-1]


def label(call: str) -> bytes:
    """The fixed-width description of a call that every process compares with its own."""
    text = call.encode()
    if len(text) >= _CALL_BYTES:
        text = text[: _CALL_BYTES - 16] + b"... #%08x" % zlib.crc32(text)
    return text.ljust(_CALL_BYTES)


def of_message(call: bytes) -> bytes:
    """The label of a call whose slots hold bytes with their length, and so can be read whatever was expected."""
    return call[:-1] + _MESSAGE


def mismatch(sides: dict[int, str]) -> PacelineError:
    advice = "Every process must make the same calls in the same order, with equal shapes and dtypes."
    return disagreement("a collective call", sides, advice)


def _each_call(made: bytes) -> list[bytes]:
    return [made[at : at + _CALL_BYTES] for at in range(0, len(made), _CALL_BYTES)]


def _is_called_off(made: bytes) -> bool:
    calls = _each_call(made)
    return of_message(label(OUT_OF_MEMORY)) in calls and all(call.endswith(_MESSAGE) for call in calls)


def _text(padded: bytes | memoryview) -> str:
    return str(padded, "utf-8", "replace").strip()


class Channel:
    """Joins the `members` of a group that are on one host. Its own `rank` and `size` count only those."""

    def __init__(self, segment: Segment, members: list[int], member: int, timeout: float) -> None:
        rank, size = members.index(member), len(members)
        self.members, self.rank, self.size, self.timeout = members, rank, size, timeout
        self.site: str | None = None
        """Where the running call was made, if that was on another thread."""
        self.slot_bytes = _slot_bytes(size)
        self._segment, self._memory = segment, segment.memory
        self._round = 0
        signals, self._progress, self._calls, self._data, _ = _offsets(size)
        tables = [
            [
                semaphore.Semaphore(self._memory, signals + (side * size + owner) * semaphore.SIZE)
                for owner in range(size)
            ]
            for side in range(2)
        ]
        self._own = [table[rank] for table in tables]
        self._peers = [table[:rank] + table[rank + 1 :] for table in tables]
        self._raw = [
            [memoryview(self._memory)[offset : offset + self.slot_bytes] for offset in self._slot_offsets(turn)]
            for turn in range(4)
        ]
        self._views = lru_cache(maxsize=256)(self._make_views)
        for own in self._own:
            own.initialise()
        segment.claim(rank)

    def slots(self, dtype: torch.dtype, length: int) -> list[Tensor]:
        """The first `length` elements of every process's slot in the coming round."""
        return self._views(self._round % 4, dtype, length)

    def raw_slots(self) -> list[memoryview]:
        """Every process's whole slot in the coming round, as bytes."""
        return self._raw[self._round % 4]

    def meet(self, call: bytes) -> None:
        """End the round: wait for all, and check that they make the same call."""
        memory, side = self._memory, self._round % 2
        if memory[0]:
            raise self._recorded_failure()
        calls = self._calls + side * self.size * _CALL_BYTES
        mine = calls + self.rank * _CALL_BYTES
        memory[mine : mine + _CALL_BYTES] = call
        peers, own = self._peers[side], self._own[side]
        for peer in peers:
            peer.post()
        self._round += 1
        _PROGRESS.pack_into(memory, self._progress + self.rank * _PROGRESS.size, self._round)
        for _ in peers:
            if not own.take_soon():
                with clock.waiting:
                    self._sleep_on(own, call)
        made = memory[calls : calls + self.size * _CALL_BYTES]
        if made != call * self.size and not _is_called_off(made):
            raise self._mismatch(made)

    def where(self, call: bytes) -> str:
        return f"{_text(call)} at {self.site or call_site()}"

    def fail(self, error: BaseException) -> None:
        """Make every later round raise, on every process: after a broken one, nobody knows where the rest are."""
        if not self._memory[0]:
            own = self.members[self.rank]
            text = str(error) if isinstance(error, PacelineError) else f"Process {own} raised {error!r}."
            self._memory[1:_FAILURE_BYTES] = text.encode()[: _FAILURE_BYTES - 1].ljust(_FAILURE_BYTES - 1)
            self._memory[0] = 1

    def close(self) -> None:
        self._views.cache_clear()
        self._segment.close()

    def _mismatch(self, made: bytes) -> PacelineError:
        """All have seen it in the same round, so one more can carry the call sites, which no other pays for."""
        slots = self.raw_slots()
        site = (self.site or call_site()).encode(errors="replace")
        slots[self.rank][:_SITE_BYTES] = site[:_SITE_BYTES].ljust(_SITE_BYTES)
        self.meet(label("comparing call sites"))
        calls = _each_call(made)
        sides = (f"{_text(call)} at {_text(slot[:_SITE_BYTES])}" for call, slot in zip(calls, slots, strict=True))
        return mismatch(dict(zip(self.members, sides, strict=True)))

    def _recorded_failure(self) -> PacelineError:
        return PeerLostError(_text(self._memory[1:_FAILURE_BYTES]))

    def _sleep_on(self, own: semaphore.Semaphore, call: bytes) -> None:
        deadline = time.monotonic() + self.timeout
        while not own.take_within(_NAP_SECONDS):
            if self._memory[0]:
                raise self._recorded_failure()
            gone = [rank for rank in self._absent() if not self._segment.is_claimed(rank)]
            # Looked up again, since a process may arrive and then end in good order between the two checks.
            if gone := [rank for rank in self._absent() if rank in gone]:
                advice = "If it failed, its own error is the cause; if not, it skipped a call that all must make."
                raise self._lost(gone, "ended", call, advice)
            if time.monotonic() > deadline and (late := list(self._absent())):
                advice = "Every process must make this call; if one is only slow, raise `timeout`."
                raise self._lost(late, f"did not come within {self.timeout:g} s", call, advice)

    def _lost(self, ranks: list[int], event: str, call: bytes, advice: str) -> PacelineError:
        who = name_processes([self.members[rank] for rank in ranks]).capitalize()
        where = self.where(call)
        return PeerLostError(f"{who} {event} while process {self.members[self.rank]} waited in {where}. {advice}")

    def _absent(self) -> Iterator[int]:
        for rank in range(self.size):
            if _PROGRESS.unpack_from(self._memory, self._progress + rank * _PROGRESS.size)[0] < self._round:
                yield rank

    def _slot_offsets(self, turn: int) -> list[int]:
        shift, side = divmod(turn, 2)
        slots = (side * self.size + (rank + shift) % self.size for rank in range(self.size))
        return [self._data + slot * self.slot_bytes for slot in slots]

    def _make_views(self, turn: int, dtype: torch.dtype, length: int) -> list[Tensor]:
        with torch.inference_mode(False):  # the views outlive the caller's mode
            return [
                torch.frombuffer(self._memory, dtype=dtype, count=max(length, 1), offset=offset)[:length]
                for offset in self._slot_offsets(turn)
            ]
