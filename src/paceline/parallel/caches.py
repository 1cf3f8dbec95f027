"""transformers' caches of keys and values, under whichever name a release passes them to a block."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn


def among(args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    return list(filter(_is_cache, (*args, *kwargs.values())))


def is_needed(block: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Generating reads its cache. Training fills one too, by default, and reads it only if it was given a prefix."""
    is_training = block.training and torch.is_grad_enabled()
    return any(not is_training or each.get_seq_length() for each in among(args, kwargs))


def removed(args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    return (
        [None if _is_cache(each) else each for each in args],
        {name: None if _is_cache(each) else each for name, each in kwargs.items()},
    )


def _is_cache(value: Any) -> bool:
    return hasattr(value, "get_seq_length")
