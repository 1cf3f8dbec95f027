"""Corrections to torch's `DTensor`, for what scripts do to a weight."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from paceline.config.errors import PacelineError
from paceline.tensors import sharded


@cache
def mend_dtensor() -> None:
    """torch ignores `tensor.data = new`, and gives a process's own part as the value of a sum yet to be taken.

    On the CPU it also draws the same random values for every part.
    """
    from torch.distributed.tensor import DTensor

    def assign(tensor: Any, new: Tensor) -> None:
        if not sharded.is_sharded(new) or (new.shape, new.dtype) != (tensor.shape, tensor.dtype):
            raise PacelineError("A shard can only take the values of a sharded tensor of its own shape and dtype.")
        sharded.local(tensor).copy_(sharded.local(new.detach().redistribute(placements=tensor.placements)))  # type: ignore[attr-defined]

    def item(tensor: Any) -> Any:
        if any(each.is_partial() for each in tensor.placements):
            sharded.require_whole(tensor)
        return Tensor.item(tensor)

    def drawing(name: str) -> Callable[..., Tensor]:
        def draw(tensor: Any, *args: Any, **kwargs: Any) -> Any:
            whole = getattr(torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device), name)(*args, **kwargs)
            sharded.local(tensor).copy_(sharded.part_of(whole, tensor))
            return tensor

        return draw

    methods = {
        **{name: drawing(name) for name in ("normal_", "uniform_", "bernoulli_")},
        "data": property(vars(Tensor.__base__)["data"].__get__, assign),
        "item": item,
        "__bool__": lambda each: bool(each.full_tensor()),
        "__float__": lambda each: float(item(each)),
    }
    for name, method in methods.items():
        setattr(DTensor, name, method)
