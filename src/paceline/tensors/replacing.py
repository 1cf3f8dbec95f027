"""Replacing a model's parameters, so that a list or an optimizer that holds the old ones still works."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from paceline.tensors import nested

_PLACE = "_paceline_place"


class Replaced(nn.Parameter):
    """What an old parameter turns into. It has no memory, and passes every use on to the new one."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = nested.map_tensors(current, (args, kwargs or {}))
        return function(*args, **kwargs)


def current(parameter: Tensor) -> Tensor:
    if not isinstance(parameter, Replaced):
        return parameter
    owner, name = vars(parameter)[_PLACE]
    new: Tensor = getattr(owner, name)
    return new


@contextmanager
def replacing_parameters(module: nn.Module) -> Iterator[None]:
    """Around code that puts new parameters into `module`."""
    before = [(owner, *each) for owner in module.modules() for each in owner.named_parameters(recurse=False)]
    yield
    for owner, name, old in before:
        if (new := getattr(owner, name)) is not old and type(old) is nn.Parameter:
            vars(new).update(vars(old) | vars(new))  # marks that libraries leave on their parameters
            old.grad, old.data = None, torch.empty(0, dtype=old.dtype, device=old.device)
            old.__class__ = Replaced
            vars(old)[_PLACE] = owner, name  # and not the new one itself, which a later step may replace too
