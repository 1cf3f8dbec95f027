"""Keeping autocast from holding a low-precision copy of every sharded weight until backward."""

from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from paceline.config import internals


class _Cast(NamedTuple):
    weight: Tensor
    dtype: torch.dtype
    is_transposed: bool


def recasting_weights() -> AbstractContextManager[Any]:
    """Backward casts each weight again, once it has been gathered. The result has the same bits."""
    return torch.autograd.graph.saved_tensors_hooks(_pack, _unpack)


def _pack(tensor: Tensor) -> Any:
    node: Any = tensor.grad_fn
    if is_transposed := node is not None and node.name() == "TBackward0":
        node = node.next_functions[0][0]
    if node is not None and node.name() == "ToCopyBackward0":
        weight = getattr(node.next_functions[0][0], "variable", None)
        if isinstance(weight, torch.nn.Parameter) and weight.device == tensor.device:
            return _Cast(weight, tensor.dtype, is_transposed)
    return tensor.detach(), internals.version(tensor)


def _unpack(packed: Any) -> Tensor:
    if isinstance(packed, _Cast):
        cast = packed.weight.detach().to(packed.dtype)
        return cast.t() if packed.is_transposed else cast
    tensor, version = packed
    if internals.version(tensor) != version:  # which autograd checks itself only without such hooks
        raise RuntimeError("A tensor that backward needs has been modified by an inplace operation.")
    return tensor  # type: ignore[no-any-return]
