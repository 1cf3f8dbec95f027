"""A checkpoint's tensors, matched to a model's and checked before any is read."""

import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, Self

from torch import Tensor, nn

from paceline.bigmodel.headers import Entry, read_entries
from paceline.checkpoint.codec import named_dtype
from paceline.config.errors import PacelineError, some_of
from paceline.config.sites import warn
from paceline.tensors import mapped
from paceline.tensors.weights import tied

_OLD_ENDINGS = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}


class Stored:
    def __init__(self, entries: Mapping[str, Entry], where: str) -> None:
        self.entries, self._where = dict(entries), where
        self._mapping = cache(_map_file)

    @classmethod
    def of(cls, checkpoint: object) -> Self:
        return cls(read_entries(checkpoint), str(checkpoint))

    def tensor(self, name: str) -> Tensor:
        """Mapped from its file. Only what is then used is read."""
        entry = self.entries[name]
        if entry.loaded is not None:
            return entry.loaded  # type: ignore[no-any-return]
        return self._mapping(entry.path).tensor(entry.offset, named_dtype(entry.dtype), entry.shape, entry.strides)

    def match(self, model: nn.Module, live: Mapping[str, Any], strict: bool | None) -> None:
        """Give the entries the names in `live`, the model's state. If `strict` is False, its own values may stay."""
        renamed = _in_models_terms(model, self.entries, live)
        extra = [name for name in renamed if name not in live and not _is_left_over(model, name)]
        self.entries = {name: renamed[name] for name in live if name in renamed}
        for names in tied({name: each for name, each in live.items() if isinstance(each, Tensor)}):
            self._complete_tie(names)
        lacking = [name for name in live if name not in self.entries]
        faults = [f"the checkpoint lacks {some_of(lacking)}"] * bool(lacking)
        faults += [f"the model lacks {some_of(extra)}"] * bool(extra)
        message = f"Of the model and {self._where}, {'; '.join(faults)}."
        is_empty = not self.entries or any(getattr(live[name], "is_meta", False) for name in lacking)
        if is_empty or (faults and strict) or (lacking and strict is None):
            if lacking and extra and hasattr(model, "from_pretrained"):
                message += " Where transformers renames weights, use from_pretrained."
            if strict is None and not is_empty:
                message += " To keep the model's own values for what the checkpoint lacks, pass strict=False."
            raise PacelineError(message)
        for name, entry in self.entries.items():
            dtype, own = named_dtype(entry.dtype), live[name]
            # An fp8 weight means nothing without its scale.
            is_convertible = dtype == own.dtype or (
                dtype.is_floating_point and own.is_floating_point() and entry.itemsize > 1
            )
            if entry.shape != own.shape or not is_convertible:
                raise PacelineError(
                    f"{name} is {own.dtype} {tuple(own.shape)} here, but {dtype} {entry.shape} in {entry.path}."
                )
        if faults:
            warn(message)

    def _complete_tie(self, names: list[str]) -> None:
        """A tied weight is stored under any one of its names."""
        found = [name for name in names if name in self.entries]
        for other in found[1:]:
            first, second = self.tensor(found[0]), self.tensor(other)
            if first.data_ptr() != second.data_ptr() and not mapped.are_equal(first, second):
                raise PacelineError(f"{found[0]} and {other} are tied here, but differ in {self._where}.")
        self.entries |= {name: self.entries[found[0]] for name in names if found}


def _map_file(path: Path) -> mapped.Mapping:
    with path.open("rb") as file:
        return mapped.Mapping(file, str(path))


def _in_models_terms(model: nn.Module, entries: dict[str, Entry], live: Mapping[str, Any]) -> dict[str, Entry]:
    """Files on the Hub may be those of a transformers model without its head, or with another."""
    prefix = f"{getattr(model, 'base_model_prefix', '')}."

    def rename(name: str) -> str:
        modern = next((name.removesuffix(old) + new for old, new in _OLD_ENDINGS.items() if name.endswith(old)), name)
        others = (modern, prefix + modern, modern.removeprefix(prefix))
        return name if name in live else next((each for each in others if each in live and each not in entries), name)

    return {rename(name): entry for name, entry in entries.items()}


def _is_left_over(model: nn.Module, name: str) -> bool:
    """Files on the Hub hold buffers that today's transformers computes, or no longer has."""
    ignored = (getattr(part, "_keys_to_ignore_on_load_unexpected", None) or () for part in model.modules())
    patterns = [r"\.(attn\.(masked_)?bias|rotary_emb\.inv_freq|position_ids)$"] * hasattr(model, "base_model_prefix")
    patterns += (each for group in ignored for each in group)
    return any(re.search(pattern, name) for pattern in patterns) or name in dict(model.named_buffers())
