"""What a split model cannot do. Left alone, torch would get each of these wrong in silence, or crash."""

from collections.abc import Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from paceline.config import internals
from paceline.config.errors import PacelineError
from paceline.parallel import caches
from paceline.parallel.audit import is_due
from paceline.tensors import nested, sharded
from paceline.tensors.hooks import trainable

_DEEPEST_OBJECT = 4
_NEEDS_ALL = "_paceline_is_clipped_with_others"
THROUGH_THE_OUTPUT = "A sharded model's loss must be computed from what its forward returns."


class Unit:
    """Watches a module that FSDP gathers as one. Its hooks must be registered before FSDP's, and so run inside them."""

    def __init__(self, name: str, module: nn.Module) -> None:
        self._name, self._module = name, module
        self._calls = 0
        self._before: Any = None
        module.register_forward_pre_hook(self.enter)
        module.register_forward_hook(self.leave)

    def check_summed(self) -> None:
        if any(each.grad is not None for each in self._gathered()):
            raise PacelineError(f"A gradient of {self._name} was never summed. {THROUGH_THE_OUTPUT}")

    def _gathered(self) -> list[Tensor]:
        return [each for group in internals.fsdp_groups(self._module) for each in internals.fsdp_gathered(group)]

    def _marks(self) -> Any:
        """Changes through `.data` leave no trace but in the values, which are read only now and then."""
        weights = self._gathered()
        sums = [sharded.local(each).detach().sum().nan_to_num().item() for each in weights if is_due(self._calls)]
        return list(map(internals.version, weights)), sums

    def enter(self, *_: object) -> None:
        self._calls += 1
        self._before = self._marks()

    def leave(self, _: nn.Module, __: Any, output: Any) -> Any:
        if self._marks() != self._before:
            raise PacelineError(
                f"The forward of {self._name} changes its own weights, which its shards would not keep."
            )
        storages = {internals.storage_identity(sharded.local(each)) for each in self._gathered()}

        def is_weight(tensor: Tensor) -> bool:
            return tensor.layout == torch.strided and internals.storage_identity(sharded.local(tensor)) in storages

        def needs_copy(tensor: Tensor) -> bool:
            # A weight is about to be freed. An in-place change to a view would drop FSDP's hook.
            return is_weight(tensor) or (tensor.requires_grad and internals.view_base(tensor) is not tensor)

        for tensor in _hidden_tensors(output, _DEEPEST_OBJECT):
            if is_weight(tensor):
                raise PacelineError(f"{self._name} returns one of its weights inside an object. Return a clone of it.")
            if tensor.requires_grad:
                internals.gather_before_backward(self._module, tensor)
        if not any(map(needs_copy, nested.tensors(output))):
            return output
        return nested.map_tensors(lambda tensor: tensor.clone() if needs_copy(tensor) else tensor, output)


def forbid_torch_clipping(parameter: Tensor) -> None:
    """For a plain parameter, where this process's gradients are not all that the norm is taken of."""
    _watch_clipping()
    setattr(parameter, _NEEDS_ALL, True)


@cache
def _watch_clipping() -> None:
    def check(parameters: list[Tensor]) -> None:
        if any(hasattr(each, _NEEDS_ALL) for each in parameters):
            raise PacelineError("torch's clipping sees only this process's gradients. Use accelerator.clip_grad_norm_.")

    internals.before_torch_clips(check)


def forbid_direct_use(name: str, parameter: Tensor) -> None:
    """FSDP sets the shard's gradient by hand. One that autograd brings has not been summed over the processes."""

    def refuse(_: Tensor) -> None:
        raise PacelineError(
            f"The loss uses {name} outside the forward of its model or block, where each process has only a shard of "
            "it. Move that use into the forward; for a penalty on the weights, use the optimizer's weight_decay."
        )

    with trainable(parameter):
        parameter.register_hook(refuse)


def check_no_other_hook(name: str, parameter: Tensor) -> None:
    if internals.tensor_hook_count(parameter) > 1:
        raise PacelineError(f"{name} has a hook, which autograd never calls on a shard. Change `.grad` after backward.")


def forbid_second_derivatives(_: nn.Module, __: Any, output: Any) -> None:
    """A forward hook. The collectives in a split model's backward are not themselves differentiable."""

    def refuse(_: Tensor) -> None:
        if torch.is_grad_enabled():
            raise PacelineError(
                "create_graph=True, as in a gradient penalty, cannot pass through a split model. To keep this one "
                "whole while others are sharded, use accelerator.prepare_model(model, shard=False)."
            )

    for tensor in (*nested.tensors(output), *_hidden_tensors(output, _DEEPEST_OBJECT)):
        if tensor.grad_fn is not None:
            tensor.register_hook(refuse)


def _hidden_tensors(value: Any, depth: int) -> Iterator[Tensor]:
    """Those in objects that FSDP does not look into, such as a distribution."""
    for leaf in nested.leaves(value) if depth else ():
        if hasattr(leaf, "__dict__") and not isinstance(leaf, Tensor | nn.Module | type) and not caches.is_cache(leaf):
            yield from nested.tensors(vars(leaf))
            yield from _hidden_tensors(vars(leaf), depth - 1)
