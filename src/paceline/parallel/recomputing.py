"""Activation checkpointing: a block's forward is run again in backward, in place of keeping what it computed."""

import copy
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from paceline.parallel import caches
from paceline.runtime import generators, stateful
from paceline.tensors import nested
from paceline.tensors.patch import ForwardPatch


class Recomputed(ForwardPatch):
    def __call__(self, *given: Any, **named: Any) -> Any:
        if not torch.is_grad_enabled() or caches.is_needed(self.module, given, named):
            return self.inner(*given, **named)
        arguments = _copied(caches.removed(given, named))  # a second run would fill a cache again
        first_run = _Conditions(self.module)

        def run(*_: Tensor) -> Any:
            args, kwargs = _copied(arguments)
            return self.inner(*args, **kwargs)

        return checkpoint(
            run,
            *nested.tensors(arguments),  # which tell it the device whose random state to keep
            context_fn=lambda: (nullcontext(), first_run),
            use_reentrant=False,
        )


class _Conditions:
    """All but its arguments that a block's result depends on, and that torch does not bring back for a second run.

    That run gets copies of the buffers, so it does not move running statistics again.
    """

    def __init__(self, block: nn.Module, copies: bool = True) -> None:
        self._block = block
        self._modes = {module: module.training for module in block.modules()}
        self._buffers = [
            (owner, name, buffer.clone() if copies else buffer)
            for owner in self._modes
            for name, buffer in owner.named_buffers(recurse=False)
        ]
        self._random = generators.snapshot(None)
        attributes = (each for module in self._modes for each in vars(module).values())
        self._generators = [
            (each, copy.deepcopy(stateful.state_of(each))) for each in attributes if stateful.is_generator(each)
        ]

    def __enter__(self) -> None:
        self._later = _Conditions(self._block, copies=False)
        self._install(Tensor.clone)

    def __exit__(self, *_: object) -> None:
        self._later._install(lambda buffer: buffer)

    def _install(self, prepare: Callable[[Tensor], Tensor]) -> None:
        for module, mode in self._modes.items():
            module.training = mode
        for owner, name, buffer in self._buffers:
            setattr(owner, name, prepare(buffer))
        generators.restore(self._random, None)
        for generator, state in self._generators:
            stateful.load_into(generator, state)


def _copied(value: Any) -> Any:
    """The caller may go on to change a list that it has passed, as a DenseNet does."""
    if type(value) is dict:
        return {key: _copied(item) for key, item in value.items()}
    return type(value)(map(_copied, value)) if type(value) in (list, tuple) else value
