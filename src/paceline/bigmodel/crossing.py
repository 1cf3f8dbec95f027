"""Moving a module's inputs to the device that it runs on."""

from collections.abc import Collection
from typing import Any

import torch
from torch import nn

from paceline.tensors import nested
from paceline.tensors.patch import ForwardPatch


class OnDevice(ForwardPatch):
    def __init__(self, module: nn.Module, device: torch.device, skip_keys: Collection[str], returns: bool) -> None:
        """With `returns`, outputs go back to where the first input was."""
        super().__init__(module)
        self._device, self._skip_keys, self._returns = device, skip_keys, returns

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        first = next(nested.tensors((args, kwargs)), None)
        output = self.inner(*move(args, self._device, ()), **move(kwargs, self._device, self._skip_keys))
        return move(output, first.device, self._skip_keys) if self._returns and first is not None else output


def move(value: Any, device: torch.device, skip_keys: Collection[str]) -> Any:
    items = nested.children(value)
    if items is None:
        return value.to(device) if isinstance(value, torch.Tensor) else value
    moved = {key: item if key in skip_keys else move(item, device, skip_keys) for key, item in items.items()}
    return value if all(moved[key] is item for key, item in items.items()) else nested.rebuild(value, moved)
