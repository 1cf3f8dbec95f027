"""Hooks on parameters that may be unfrozen only later."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor


@contextmanager
def trainable(parameter: Tensor) -> Iterator[Tensor]:
    """torch takes a hook only for a tensor that requires gradients, but keeps it afterwards."""
    before = parameter.requires_grad
    yield parameter.requires_grad_()
    parameter.requires_grad_(before)
