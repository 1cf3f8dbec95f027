"""Drawing dropout's masks on the CPU with a generator that fills whole arrays. torch's draws one element at a time."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from paceline.config import internals
from paceline.tensors.patch import ForwardPatch

_FEWEST_ELEMENTS = 2**13  # below this, starting a generator takes as long as torch's draws


def use_quick_masks(model: nn.Module) -> None:
    for module in model.modules():
        if getattr(module.forward, "__func__", None) is nn.Dropout.forward:
            _QuickDropout(module)


class _QuickDropout(ForwardPatch):
    can_be_left_out = True

    def __call__(self, input: Any) -> Any:
        layer: Any = self.module
        if not (layer.training and 0 < layer.p < 1 and _is_suited(input)):
            return self.inner(input)
        mask = _mask(input.numel(), layer.p).view(input.shape).to(input.dtype)
        return input.mul_(mask) if layer.inplace else input * mask


def _is_suited(input: Any) -> bool:
    return (
        not torch.compiler.is_compiling()
        and type(input) is Tensor
        and input.is_cpu
        and input.dtype in (torch.float32, torch.bfloat16)
        and input.layout == torch.strided
        and not input.is_nested
        and input.numel() >= _FEWEST_ELEMENTS
        and not internals.inside_transform()
    )


def _mask(length: int, p: float) -> Tensor:
    """Seeded from torch's generator, so that whatever restores that gets the same mask again."""
    seed = torch.empty(2, dtype=torch.int64, device="cpu").random_().tolist()
    draws = np.random.SFC64(seed).random_raw((length + 1) // 2).view(np.uint32)[:length]
    is_kept = draws >= np.uint32(p * 2**32)
    return torch.from_numpy(np.multiply(is_kept, np.float32(1 / (1 - p)), out=draws.view(np.float32)))
