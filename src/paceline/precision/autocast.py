"""Running a forward pass in lower precision."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from paceline.config.errors import PacelineError
from paceline.precision.recasting import recasting_weights
from paceline.tensors import nested

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp8": torch.bfloat16}


class Precision:
    def __init__(self, name: str, device: torch.device, is_sharded: bool = False) -> None:
        self._is_sharded = is_sharded
        self.options: dict[str, Any] = {"cache_enabled": not is_sharded}
        self._dtype, self._device_type = _DTYPES.get(name), device.type
        self.is_mixed = self._dtype is not None
        if self._dtype is not None and not torch.amp.is_autocast_available(device.type):
            raise PacelineError(f"torch has no mixed precision on {device.type}. Use mixed_precision='no'.")
        if self._dtype == torch.bfloat16 and device.type == "cuda" and not torch.cuda.is_bf16_supported():
            raise PacelineError("This GPU has no bf16. Use mixed_precision='fp16'.")

    def autocast(self, **options: Any) -> AbstractContextManager[Any]:
        if self._dtype is None:
            return nullcontext()
        return torch.autocast(self._device_type, self._dtype, **self.options | options)

    def saving(self) -> AbstractContextManager[Any]:
        """How a model's forward keeps tensors for backward."""
        return recasting_weights() if self._is_sharded and self._dtype and torch.is_grad_enabled() else nullcontext()

    def widen(self, outputs: Any) -> Any:
        """Return a model's outputs in fp32, so that the loss and metrics are computed in it."""
        return outputs if self._dtype is None else nested.map_tensors(self._widen, outputs)

    def _widen(self, tensor: Tensor) -> Tensor:
        return tensor.float() if tensor.dtype == self._dtype else tensor
