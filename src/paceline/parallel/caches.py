"""transformers' caches of keys and values, under whichever name a release passes them to a block."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from paceline.config.errors import PacelineError
from paceline.tensors import nested


def among(args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    return list(filter(is_cache, (*args, *kwargs.values())))


def is_needed(block: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Generating reads its cache. Training fills one too, by default, and reads it only if it was given a prefix."""
    is_training = block.training and torch.is_grad_enabled()
    return any(not is_training or each.get_seq_length() for each in among(args, kwargs))


def removed(args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    return (
        [None if is_cache(each) else each for each in args],
        {name: None if is_cache(each) else each for name, each in kwargs.items()},
    )


def is_cache(value: Any) -> bool:
    return hasattr(value, "get_seq_length")


class Mark:
    """Where a cache was, in a value that is sent to a process with a cache of its own, or that can have none."""

    REFUSAL = "A pipeline keeps only a plain cache, in a plain call, and none if interleaved. Pass use_cache=False."

    def get_seq_length(self, *_: object) -> int:
        raise PacelineError(self.REFUSAL)


def replaced(value: Any, new: Any) -> Any:
    return nested.map_leaves(lambda leaf: new if is_cache(leaf) else leaf, value)


def is_simple(cache: Any) -> bool:
    """Whether it holds nothing but keys and values for each layer."""
    return hasattr(cache, "layers") and all(hasattr(layer, "keys") for layer in cache.layers)


def lengths(cache: Any) -> dict[int, tuple[int, int, str]]:
    """The batch size, length and kind of device of each layer that has been filled."""
    layers = enumerate(getattr(cache, "layers", ()))
    return {
        number: (len(layer.keys), int(layer.get_seq_length()), layer.keys.device.type)
        for number, layer in layers
        if layer.keys is not None
    }


def lengthen(cache: Any, wanted: Mapping[int, tuple[int, int, str]]) -> None:
    """A model asks any one layer how far it has got. Those that another process fills get a number a position."""
    for number, (rows, length, device) in wanted.items():
        if (lacking := length - int(cache.get_seq_length(number))) > 0:
            cache.update(filler := torch.zeros(rows, 1, lacking, 1, device=device), filler, number)
