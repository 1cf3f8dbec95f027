"""Joining the processes' results into what one process would have had."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from paceline.config.errors import PacelineError, disagreement, require_same
from paceline.data.loops import Loop, Loops
from paceline.data.shares import Layout, Span
from paceline.data.slicing import count_samples
from paceline.tensors import nested


class ByRank:
    """Joins all rows of the processes that have real samples, in rank order."""

    def __init__(self, real: Sequence[bool], held: Sequence[int] | None) -> None:
        self.real, self._held = real, held

    def spans(self, rows: list[int], own: Any) -> list[Span]:
        return [Span(rank, 0, count) for rank, count in enumerate(rows) if self.real[rank]]

    def layouts(self) -> Iterator[Layout]:
        return iter(())

    def is_column(self, parts: Sequence[Any]) -> bool:
        return _are_columns(parts, self._held)


class InDataOrder(ByRank):
    """Joins each real sample's rows in the order of the data, by finding the batches that explain the rows."""

    def __init__(self, tiers: Callable[[], Iterator[list[Layout]]], loops: Loops, fallback: ByRank | None) -> None:
        first = next(tiers())
        super().__init__([any(sizes) for sizes in zip(*(each.sizes for each in first), strict=True)], None)
        self._tiers, self._loops, self._fallback = tiers, loops, fallback
        if fallback is not None:
            self.real = fallback.real

    def layouts(self) -> Iterator[Layout]:
        return itertools.chain.from_iterable(self._tiers())

    def is_column(self, parts: Sequence[Any]) -> bool:
        as_samples = [len(part) for part in parts]
        as_fields = [count_samples(part[0]) if part else None for part in parts]
        fitting = (each for each in self.layouts() if each.held in (as_samples, as_fields))
        layout = next(fitting, None) or next(self.layouts())
        return _are_columns(parts, layout.held)

    def spans(self, rows: list[int], own: Any) -> list[Span]:
        origin = self._loops.origin(own) if isinstance(own, Tensor) else None
        for tier in itertools.chain([[Layout([origin])]] if origin else [], self._tiers()):
            fits = [(each, layout) for layout in tier if (each := layout.rows_per_sample(rows))]
            fits = [fit for fit in fits if fit[0] == 1] or fits
            orders = [layout.spans(each) for each, layout in fits]
            if orders and all(order == orders[0] for order in orders):
                return orders[0]
            if orders:
                raise PacelineError(
                    f"gather_for_metrics got {rows} rows from the processes, which fits more than one loader. "
                    "Gather each loader's results in its own loop, or right after it."
                )
        if self._fallback is not None:
            return self._fallback.spans(rows, own)
        if not any(rows):
            return [Span(0, 0, 0)]
        raise PacelineError(
            f"gather_for_metrics got {rows} rows from the processes, which ran {next(self.layouts()).held} samples, "
            "so it cannot tell which row is which sample. Gather inside the loop, where samples may differ in rows, "
            "or use gather for values that are not per sample."
        )


class LikeTheFirst(ByRank):
    """Joins a finished loop's samples as the script's first gather of them did, so that its columns stay paired.

    Scripts for Accelerate mix `gather` with `gather_for_metrics` there, since both keep rank order and padding.
    """

    def __init__(self, wanted: ByRank, loop: Loop) -> None:
        super().__init__(wanted.real, None)
        self._wanted, self._loop = wanted, loop

    def layouts(self) -> Iterator[Layout]:
        return self._wanted.layouts()

    def is_column(self, parts: Sequence[Any]) -> bool:
        return self._wanted.is_column(parts)

    def spans(self, rows: list[int], own: Any) -> list[Span]:
        loop, wants_order = self._loop, isinstance(self._wanted, InDataOrder)
        if rows == (layout := loop.whole()).held:
            if loop.is_gathered_in_order is None:
                loop.is_gathered_in_order = wants_order
            if loop.is_gathered_in_order != wants_order:
                return (
                    layout.spans(1) if loop.is_gathered_in_order else ByRank([True] * len(rows), None).spans(rows, own)
                )
        return self._wanted.spans(rows, own)


def like_the_first(wanted: ByRank, loops: Loops) -> ByRank:
    ended = loops.just_ended()
    return LikeTheFirst(wanted, ended[0]) if ended and len(ended[0].shares) > 1 else wanted


def merge(parts: Sequence[Any], rank: int, order: ByRank, place: str = "value") -> Any:
    """Join `parts`, one from each process, which must be nested alike."""
    own = parts[rank]
    if all(part is None for part in parts):
        return None
    if all(isinstance(part, nested.ARRAYS) and part.ndim for part in parts):
        return _merge_arrays(parts, order.spans([len(part) for part in parts], own), place)
    if all(isinstance(part, list | tuple) for part in parts):
        if (batches := _merge_batches(parts, rank, order, place)) is not None:
            return batches
        if order.is_column(parts):
            spans = order.spans([len(part) for part in parts], own)
            return [item for owner, start, stop in spans for item in parts[owner][start:stop]]
    items = [nested.children(part) for part in parts]
    if all(
        item is None and not (isinstance(part, nested.ARRAYS) and part.ndim)
        for item, part in zip(items, parts, strict=True)
    ):
        return _merge_scalars([part for part, real in zip(parts, order.real, strict=True) if real], parts, place)
    if any(item is None or item.keys() != (items[0] or {}).keys() for item in items):
        raise _differ(parts, place, "Pass the same nesting on every process.")
    keys = items[rank] or {}
    merged = {key: merge([item[key] for item in items if item], rank, order, f"{place}[{key!r}]") for key in keys}
    return nested.rebuild(own, merged)


def _are_columns(parts: Sequence[Any], held: Sequence[int] | None) -> bool:
    if len({len(part) for part in parts}) > 1:
        return True
    return all(nested.is_column(part, held and held[rank]) for rank, part in enumerate(parts))  # type: ignore[arg-type]


def _merge_batches(parts: Sequence[Any], rank: int, order: ByRank, place: str) -> list[Any] | None:
    """Join lists that have an entry for each batch of a loop, such as `[model(x) for x in loader]`."""
    layout = _layout_of_entries(parts, list(order.layouts())) if isinstance(parts[rank], list) else None
    if layout is None:
        return None
    if count_samples(parts[rank][0]) is None:  # a scalar for each batch
        return [parts[owner][start] for owner, start, _ in layout.one_per_batch().spans(1)]
    return [
        merge(entries, rank, ByRank([size > 0 for size in share.sizes], share.held), f"{place}[{number}]")
        for number, (share, *entries) in enumerate(zip(layout.shares, *parts, strict=True))
    ]


def _layout_of_entries(parts: Sequence[Any], layouts: list[Layout]) -> Layout | None:
    """The loop whose batches the entries are, unless they are better explained as samples or as fields."""
    lengths = [len(part) for part in parts]
    loop = next((each for each in layouts if len(each.shares) > 1 and {len(each.shares)} == set(lengths)), None)
    if loop is None:
        return None
    rivals = layouts[: layouts.index(loop) + 1]
    are_samples = any(each.held == lengths for each in rivals)
    rows: Any = [list(map(count_samples, entries)) for entries in zip(*parts, strict=True)]
    if any(None in each for each in rows):
        return None if are_samples else loop
    # Rows for each sample, under either reading. One row is the surest sign.
    as_fields = [{layout.rows_per_sample(each) for each in rows} for layout in rivals]
    as_batches = {Layout([share]).rows_per_sample(each) for share, each in zip(loop.shares, rows, strict=True)}
    if {1} in as_fields or (are_samples and as_batches != {1}):
        return None
    if as_batches == {1} or all(None in each for each in as_fields):
        return loop
    if len(as_batches) == 1 and None not in as_batches and None not in as_fields[-1]:
        raise PacelineError(
            f"gather_for_metrics cannot tell whether a list of {lengths[0]} holds batches or fields. "
            "Join batches with torch.cat, or pass fields as a tuple or dict."
        )
    return None


def _merge_arrays(parts: Sequence[Any], spans: list[Span], place: str) -> Any:
    pieces = [parts[owner][start:stop] for owner, start, stop in spans]
    require_joinable(parts, place)
    return torch.cat(pieces).detach() if isinstance(parts[0], Tensor) else np.concatenate(pieces)


def require_joinable(parts: Sequence[Any], place: str) -> None:
    if len({str(part.dtype) for part in parts}) > 1 and not all(_is_text(part) for part in parts):
        raise _differ(parts, place, "Convert them to one dtype.")
    if len({tuple(part.shape[1:]) for part in parts}) > 1:
        raise _differ(parts, place, "Only the first dimension may differ. Use pad_across_processes for the others.")


def _merge_scalars(real: list[Any], parts: Sequence[Any], place: str) -> Any:
    if not any(isinstance(part, Tensor) for part in parts):
        return real
    require_same(f"the {place} to gather", [nested.describe(part) for part in parts], "Convert them to one dtype.")
    return torch.stack(real).detach()


def _is_text(array: Any) -> bool:
    return isinstance(array, np.ndarray) and array.dtype.kind in "US"


def _differ(parts: Sequence[Any], place: str, advice: str) -> PacelineError:
    return disagreement(f"the {place} to gather", dict(enumerate(map(nested.describe, parts))), advice)
