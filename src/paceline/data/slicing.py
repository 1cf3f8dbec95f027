"""Cutting a batch that is already collated along its first dimension."""

from typing import Any

from paceline.config.errors import PacelineError
from paceline.tensors import nested

_ADVICE = (
    "To be divided among processes, a collated batch needs one entry for each sample along its first dimension. To "
    "deal out whole batches instead, use prepare_data_loader(loader, split_batches=False)."
)


def count_samples(batch: Any) -> int | None:
    """The first dimension of the batch's first array, or else the length of its first list of plain values."""
    for leaf in nested.leaves(batch):
        if isinstance(leaf, nested.ARRAYS) and leaf.ndim:
            return len(leaf)
    if nested.is_column(batch, None):
        return len(batch)
    counts = map(count_samples, (nested.children(batch) or {}).values())
    return next((count for count in counts if count is not None), None)


def cut(batch: Any, samples: int | None, part: slice, place: str = "batch", advice: str = _ADVICE) -> Any:
    """Keep `part` of everything that has an entry for each sample. Scalars and settings stay."""
    if samples is None:
        raise PacelineError(f"A batch of type {type(batch).__name__} holds no tensor or list to divide. {advice}")
    is_array = isinstance(batch, nested.ARRAYS) and batch.ndim > 0
    if is_array or nested.is_column(batch, samples):
        if len(batch) != samples:
            raise PacelineError(f"{place} has length {len(batch)} in a batch of {samples} samples. {advice}")
        return batch[part]
    items = nested.children(batch)
    if items is not None:
        parts = {key: cut(item, samples, part, f"{place}[{key!r}]", advice) for key, item in items.items()}
        return nested.rebuild(batch, parts)
    if place == "batch" or list(nested.tensors(getattr(batch, "__dict__", None))):
        raise PacelineError(f"{place} is a {type(batch).__name__}, which Paceline cannot look into. {advice}")
    return batch
