"""Wrapping a module's `forward` in place, so that its class, attributes and `state_dict` stay as they were."""

import functools
from collections.abc import Callable, Mapping
from types import CodeType
from typing import Any

from torch import nn

from paceline.config import internals


class ForwardPatch:
    """Stands in for `module.forward`. A copy or a pickle of the module gets the plain method back."""

    can_be_left_out = False
    """Whether `torch.jit.script` may compile the method beneath it."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        # A module has one patch of each kind: that of the `Accelerator` which prepared it last.
        self.inner: Callable[..., Any] = self._without_this_kind(module.forward)
        functools.update_wrapper(self, self.inner, updated=())
        module.forward = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    @classmethod
    def remove_from(cls, model: nn.Module) -> None:
        for module in model.modules():
            cls.remove_from_own(module)

    @classmethod
    def remove_from_own(cls, module: nn.Module) -> None:
        if isinstance(module.forward, ForwardPatch):
            module.forward = cls._without_this_kind(module.forward)
            if getattr(module.forward, "__func__", None) is type(module).forward:
                del module.forward

    @classmethod
    def _without_this_kind(cls, forward: Callable[..., Any]) -> Callable[..., Any]:
        if isinstance(forward, ForwardPatch):
            forward.inner = cls._without_this_kind(forward.inner)
            return forward.inner if type(forward) is cls else forward
        return forward

    @property
    def __code__(self) -> CodeType:
        """`torch.export` reads this."""
        return self.inner.__code__

    def __reduce__(self) -> tuple[Any, ...]:
        if getattr(self.inner, "__func__", None) is type(self.module).forward:
            # Runs before the copy has its attributes, and so finds the method of the class.
            return getattr, (self.module, "forward")
        return functools.partial, (self.inner,)


def _beneath_patches(method: Any) -> Any:
    while isinstance(method, ForwardPatch) and method.can_be_left_out:
        method = method.inner
    return method


internals.before_scripting(_beneath_patches)


def intercept_calls(module: nn.Module, handler: Callable[[nn.Module, Any, Any, Any], Any]) -> None:
    """Let `handler(module, call, args, kwargs)` decide on each call, before any hook runs. The class keeps its name."""
    kind = type(module)

    def call(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return handler(self, functools.partial(kind.__call__, self), args, kwargs)

    module.__class__ = class_named_like(kind, (kind,), {"__call__": call})


def class_named_like(kind: type, bases: tuple[type, ...], members: Mapping[str, Any]) -> Any:
    """Libraries look a model up by its class's name."""
    return type(kind.__name__, bases, {**members, "__module__": kind.__module__, "__qualname__": kind.__qualname__})
