"""Letting a part of a sharded model be called from outside its forward, as `generate` calls an encoder."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from paceline.config import internals
from paceline.parallel import guards
from paceline.tensors.sharded import is_sharded


class Entrances:
    """Such a call counts as a forward of the whole model, and so has its weights gathered."""

    def __init__(self, model: nn.Module, guard: guards.Unit, blocks: Iterable[nn.Module]) -> None:
        """Must come after FSDP, whose hooks on a block are to run inside these."""
        self._model, self._guard = model, guard
        self._entered_by: nn.Module | None = None
        inner = {part for block in blocks for child in block.children() for part in child.modules()}
        for part in model.modules():
            if part is not model and part not in inner and any(map(is_sharded, part.parameters())):
                part.register_forward_pre_hook(self._enter, prepend=True, with_kwargs=True)
                part.register_forward_hook(self._leave, always_call=True)

    def _enter(self, part: nn.Module, args: Any, kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not internals.fsdp_is_idle(self._model):
            return None
        inputs = internals.fsdp_before_forward(self._model, args, kwargs)
        self._entered_by = part
        self._guard.enter()
        return inputs

    def _leave(self, part: nn.Module, args: Any, output: Any) -> Any:
        if self._entered_by is not part:
            return None
        self._entered_by = None
        output = internals.fsdp_after_forward(self._model, args, self._guard.leave(part, args, output))
        guards.forbid_second_derivatives(part, args, output)
        return output
