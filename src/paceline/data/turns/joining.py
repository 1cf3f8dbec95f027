"""Gathering as Accelerate's scripts expect it: a list of tensors holds fields, and one process gets its own value."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from torch import Tensor

from paceline.data import gathering
from paceline.data.loops import Loops
from paceline.data.merging import ByRank, like_the_first, merge
from paceline.runtime.parcels import exchange_values
from paceline.runtime.team import Team
from paceline.tensors import nested


def gather_tensors(team: Team, loops: Loops | None, value: Any) -> Any:
    """Padding stays. With `loops`, a finished loop's samples are joined as its first gather joined them."""
    if team.size == 1:
        return value
    fields, rebuild = _as_fields(value)
    parts = exchange_values(team, "gather", lambda: fields)
    return rebuild(merge(parts, team.rank, _by_rank(team, loops)))


def gather_objects(team: Team, loops: Loops, value: Any) -> Any:
    if team.size == 1:
        return value
    parts = exchange_values(team, "gather_object", lambda: list(value) if _has_items(value) else [value])
    spans = _by_rank(team, loops).spans(list(map(len, parts)), None)
    return [item for rank, start, stop in spans for item in parts[rank][start:stop]]


def gather_samples(team: Team, loops: Loops, value: Any, as_objects: bool) -> Any:
    """`gather_for_metrics`."""
    if team.size == 1:
        return value
    if has_only_tensors(value) and not as_objects:
        fields, rebuild = _as_fields(value)
        return rebuild(gathering.gather_for_metrics(team, loops, fields, may_be_any=True))
    if isinstance(value, list) or (as_objects and _has_items(value) and not isinstance(value, Mapping)):
        column = np.fromiter(value, object, len(value))  # so that its items count as samples, whatever they hold
        return list(gathering.gather_for_metrics(team, loops, column, may_be_any=True))
    return gathering.gather_for_metrics(team, loops, value, may_be_any=True)


def has_only_tensors(value: Any) -> bool:
    return {isinstance(leaf, Tensor) for leaf in nested.leaves(value)} == {True}


def _by_rank(team: Team, loops: Loops | None) -> ByRank:
    order = ByRank([True] * team.size, None)
    return order if loops is None else like_the_first(order, loops)


def _has_items(value: Any) -> bool:
    return isinstance(value, list | tuple | set | range) or bool(getattr(value, "ndim", 0))


def _as_fields(value: Any) -> tuple[dict[int, Any], Callable[[dict[int, Any]], Any]]:
    """Every list is then one of fields, and none is taken for one of samples."""

    def rebuild(fields: dict[int, Any]) -> Any:
        remaining = iter(fields.values())
        return nested.map_leaves(lambda _: next(remaining), value)

    return dict(enumerate(nested.leaves(value))), rebuild
