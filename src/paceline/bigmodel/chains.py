"""Models that take turns on a device, each whole, as the parts of a diffusion pipeline do."""

from typing import Any

import torch
from torch import nn

from paceline.bigmodel import memory
from paceline.bigmodel.crossing import move
from paceline.bigmodel.layers import require_model
from paceline.config.errors import PacelineError


class OffloadHandle:
    def __init__(self, model: nn.Module, device: torch.device, previous: "OffloadHandle | None") -> None:
        self.model, self._device, self._previous = model, device, previous
        self._hook = model.register_forward_pre_hook(self._bring, prepend=True, with_kwargs=True)
        self._is_on_device = True
        self.offload()

    def offload(self) -> None:
        """Take the model off the device."""
        self._move(to_device=False)

    def remove(self) -> None:
        self._hook.remove()

    def _bring(self, _: nn.Module, args: Any, kwargs: Any) -> Any:
        if self._previous:
            self._previous.offload()
        self._move(to_device=True)
        return move((args, kwargs), self._device, ())

    def _move(self, to_device: bool) -> None:
        if to_device != self._is_on_device:
            with torch.inference_mode(False):  # or its weights could never be trained again
                self.model.to(self._device if to_device else "cpu")
            self._is_on_device = to_device


def cpu_offload_with_hook(
    model: nn.Module, execution_device: Any = None, prev_module_hook: OffloadHandle | None = None
) -> tuple[nn.Module, OffloadHandle]:
    """Keep a whole model on the CPU until it is called. Returns the model and a handle.

    It leaves the device on the handle's `offload()`, or when a model with that handle as `prev_module_hook` is called.
    After the handle's `remove()`, a call no longer moves it.
    """
    require_model(model)
    if not isinstance(prev_module_hook, OffloadHandle | None):
        raise PacelineError(
            "prev_module_hook must be the handle that cpu_offload_with_hook returned for another model."
        )
    return model, OffloadHandle(model, memory.execution_device(execution_device), prev_module_hook)
