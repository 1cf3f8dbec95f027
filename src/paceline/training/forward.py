"""What surrounds the forward pass of a prepared model."""

import copy
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn

from paceline.config import internals
from paceline.data.loops import Loops
from paceline.precision.autocast import Precision
from paceline.runtime.streams import RandomStreams
from paceline.tensors.patch import ForwardPatch


class ForwardContext:
    """Tells layers such as BatchNorm about the forward that they are in."""

    def __init__(self, loops: Loops) -> None:
        self.loops = loops
        self.began_without_gradients = False

    def is_real(self) -> bool:
        return self.loops.forward_is_real()

    def leads_to_backward(self) -> bool:
        # A reentrant checkpoint runs its forward without gradients, and must get what its second run gets.
        return torch.is_grad_enabled() or (internals.inside_custom_function() and not self.began_without_gradients)


class PreparedForward(ForwardPatch):
    """Without `streams` it is the drop-in's."""

    can_be_left_out = True

    def __init__(
        self, model: nn.Module, context: ForwardContext, precision: Precision, streams: RandomStreams | None
    ) -> None:
        super().__init__(model)
        self._context, self._precision, self._streams = context, precision, streams

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self._compute(args, kwargs)
        context = self._context
        with_gradients = context.leads_to_backward()
        context.loops.note_forward((args, kwargs), with_gradients)
        before, context.began_without_gradients = context.began_without_gradients, not with_gradients
        try:
            streams = self._streams if self.module.training else None
            with streams.forward() if streams else nullcontext(), self._precision.saving():
                return self._compute(args, kwargs)
        finally:
            context.began_without_gradients = before

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """Under the drop-in, as under Accelerate, a copy keeps its mixed precision."""
        module, inner = copy.deepcopy((self.module, self.inner), memo)
        if self._streams or not self._precision.is_mixed:
            return inner
        twin = PreparedForward(module, ForwardContext(Loops(0)), self._precision, None)
        twin.inner = inner
        return twin

    def _compute(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with self._precision.autocast():
            outputs = self.inner(*args, **kwargs)
        return self._precision.widen(outputs)
