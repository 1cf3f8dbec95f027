"""Cutting a share into micro-batches, and joining their results."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from paceline.config.errors import PacelineError
from paceline.data import slicing
from paceline.data.shares import dealt_slice, even_sizes
from paceline.parallel import caches
from paceline.tensors import nested
from paceline.training.engine import Engine

CALL = "pipeline_step"
_CUTTING = "pipeline_step cuts its arguments along their first dimension. Let the function refer to anything else."
_PER_SAMPLE = "Return a value for each sample, along the first dimension."


@dataclass
class Piece:
    batch: list[Any]
    rows: int
    is_real: bool
    is_probe: bool = False
    """It counts for nothing, and has another size than the first piece. That shows what depends on the size."""
    used: list[Any] = field(default_factory=list)
    """The copy that the function has had last, and may have changed."""


def cut(engine: Engine, batch: Sequence[Any], most: int, with_probe: bool) -> list[Piece]:
    """Copies of the pipeline run as many micro-batches as each other, since they meet in each."""
    loops, team, trains = engine.loops, engine.team, torch.is_grad_enabled()

    def measure() -> int:
        rows = next((each for each in map(slicing.count_samples, batch) if each is not None), None)
        if not rows:
            raise PacelineError("pipeline_step found no samples. Pass it the batch, after the function.")
        if trains and any(each.requires_grad for each in nested.tensors(batch)):
            raise PacelineError("An argument of pipeline_step requires gradients. Compute it inside the function.")
        return rows

    def take(part: slice) -> list[Any]:
        return [slicing.cut(each, rows, part, f"Argument {at + 1}", _CUTTING) for at, each in enumerate(batch)]

    meets = trains or engine.gradients.has_fsdp
    every = team.exchange_result(CALL, measure) if meets else [measure()] * team.size
    loops.note_forward(batch, trains)
    is_real, rows, parts = loops.forward_is_real(), every[team.rank], min(most, max(every))
    sizes = even_sizes(rows, parts)
    pieces = [Piece(take(dealt_slice(rows, parts, at)), n or 1, is_real and n > 0) for at, n in enumerate(sizes)]
    if with_probe and parts > 1:
        size = min(sizes[0] - 1 or 2, rows)
        pieces.append(Piece(take(slice(size)), size, is_real=False, is_probe=True))
    return pieces


def loss_in(result: Any) -> Tensor:
    loss = result.get("loss") if isinstance(result, Mapping) else result[0] if type(result) is tuple else result
    loss = getattr(loss, "loss", loss)
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        raise PacelineError(
            "pipeline_step's function must return the loss: alone, first in a tuple, or under the name 'loss'. For "
            f"inference, call it under torch.no_grad(). It returned {nested.describe(result)}."
        )
    return loss


def add_up(values: Sequence[Any], counts: Sequence[float] | None) -> Any:
    """The sum, or with `counts` the mean."""
    if counts is None or len(values) == 1:
        return sum(values)
    # A micro-batch with nothing to count has a mean of NaN, which must not spread.
    counted = [value * (count / sum(counts)) for value, count in zip(values, counts, strict=True) if count]
    return sum(counted) if counted else values[0]


class Joiner:
    def __init__(self, pieces: list[Piece], counts: list[float] | None, knows_numbers: bool) -> None:
        """`counts` say how numbers add up, if the script has told."""
        self._pieces, self._counts, self._knows_numbers = pieces, counts, knows_numbers
        self.kept = [at for at, piece in enumerate(pieces) if piece.is_real] or [0]

    def join(self, parts: list[Any], known: Mapping[int, Any]) -> Any:
        """`parts` has an entry for each piece. `known` has results that are worked out already, by the first's id."""
        first, kept = parts[0], [parts[at] for at in self.kept]
        if id(first) in known:
            return known[id(first)]
        if isinstance(first, Tensor):
            self._check_shapes(parts)
        if isinstance(first, int | float) or (isinstance(first, Tensor) and not first.dim()):
            if not self._knows_numbers:
                raise PacelineError(
                    "pipeline_step's function returns a number that could be a sum or a mean over its micro-batch. "
                    f"{_PER_SAMPLE} Or say how all numbers add up: count= for a mean over tokens, or reduction=."
                )
            return add_up(kept, self._counts and [self._counts[at] for at in self.kept])
        if isinstance(first, Tensor):
            return torch.cat(kept)
        if isinstance(first, list) and all(map(nested.is_column, parts, (each.rows for each in self._pieces))):
            return [item for part in kept for item in part]
        if (items := nested.children(first)) is not None:
            columns: list[Any] = list(map(nested.children, parts))
            join = partial(self.join, known=known)
            return nested.rebuild(first, {key: join([each[key] for each in columns]) for key in items})
        if first is not None and not isinstance(first, caches.Mark):
            raise PacelineError(f"pipeline_step cannot join results of type {type(first).__name__}. {_PER_SAMPLE}")
        return first

    def _check_shapes(self, parts: list[Tensor]) -> None:
        sizes, shapes = [each.rows for each in self._pieces], [tuple(part.shape) for part in parts]
        ignores_size = len(set(sizes)) > 1 and len(set(shapes)) == 1 and parts[0].dim() and len(parts[0])
        if ignores_size or len({(len(shape), shape[1:]) for shape in shapes}) > 1:
            raise PacelineError(f"Micro-batches of {sizes} samples give results of shapes {shapes}. {_PER_SAMPLE}")
