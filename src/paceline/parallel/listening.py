"""The hook on each prepared parameter, which reports its gradient or refuses a plain `loss.backward()`."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from paceline.config import internals
from paceline.config.errors import PacelineError
from paceline.tensors.hooks import trainable


class Listener:
    """What the parameters' hooks report to. It holds no parameter, since a cycle through a hook is never freed."""

    on_gradient: Callable[[int], None] | None = None
    allows_plain_backward = False
    is_filler = False
    """Whether the running backward is for a share that counts for nothing."""


class _Hook(NamedTuple):
    listener: Listener
    number: int

    def __call__(self, _: Tensor) -> None:
        if self.listener.on_gradient is not None:
            self.listener.on_gradient(self.number)
        elif not self.listener.allows_plain_backward:
            raise PacelineError(
                "loss.backward() reached a prepared parameter. Call accelerator.backward(loss) instead, on the "
                "Accelerator that prepared it: that is what weights, scales and sums the gradients. "
                "For a gradient that is not trained on, use torch.autograd.grad."
            )


def report_to(listener: Listener, parameter: Tensor, number: int) -> None:
    """A parameter reports to the Accelerator that prepared it last, also if it is unfrozen only later."""
    hooks = internals.gradient_hooks(parameter)
    for key in [key for key, other in hooks.items() if isinstance(other, _Hook)]:
        del hooks[key]
    if (parameter.is_floating_point() or parameter.is_complex()) and not parameter.is_inference():
        with trainable(parameter):
            parameter.register_post_accumulate_grad_hook(_Hook(listener, number))


def has_foreign_hook(parameter: Tensor) -> bool:
    return not all(isinstance(hook, _Hook) for hook in internals.gradient_hooks(parameter).values())
