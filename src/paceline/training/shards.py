"""Optimizers on sharded parameters."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, optim

from paceline.config.errors import PacelineError
from paceline.tensors import sharded
from paceline.tensors.elsewhere import is_elsewhere, is_staged
from paceline.tensors.optimizers import ELEMENTWISE, is_torchs_own, parameters_of
from paceline.tensors.replacing import Replaced, current


def rebind(optimizer: optim.Optimizer) -> None:
    """Give an optimizer the shards of the parameters that it was made with, and cut any state that it has."""
    for group in optimizer.param_groups:
        group["params"][:] = map(current, group["params"])
    for old in [each for each in optimizer.state if isinstance(each, Replaced)]:
        optimizer.state[current(old)] = optimizer.state.pop(old)
    every = parameters_of(optimizer)
    for parameter in filter(is_elsewhere, every):
        optimizer.state.pop(parameter, None)
    parameters = list(filter(sharded.is_sharded, every))
    if (parameters and isinstance(optimizer, optim.LBFGS | optim.Adafactor)) or (
        isinstance(optimizer, optim.LBFGS) and any(map(is_staged, every))
    ):
        raise PacelineError(
            f"torch's {type(optimizer).__name__} needs whole weights, and so cannot train a split model."
        )
    if parameters and not is_torchs_own(optimizer) and torch.__version__ < "2.11":
        raise PacelineError(
            f"To train a split model with {type(optimizer).__name__}, upgrade torch to 2.11 or later. This release "
            "computes wrongly with the norms of sharded tensors."
        )
    for parameter in parameters:
        state = optimizer.state.get(parameter, {})
        for name, value in state.items():
            if type(value) is Tensor and value.shape == parameter.shape:
                state[name] = sharded.spread_like(parameter, sharded.part_of(value, parameter))


def mark_absent_state(optimizer: optim.Optimizer, state: dict[str, Any]) -> None:
    """A hook on `state_dict`. With stand-ins in it, one stage's part cannot be saved as if it were all."""
    for group, packed in zip(optimizer.param_groups, state.get("param_groups", ()), strict=False):
        for parameter, key in zip(group["params"], packed["params"], strict=False):
            if is_elsewhere(parameter):
                state["state"][key] = {"state": parameter.detach()}


@contextmanager
def on_local_parts(optimizer: optim.Optimizer) -> Iterator[None]:
    """For one step, an optimizer sees plain tensors. That opens the fused kernels to it, and costs no dispatch."""
    if type(optimizer) not in ELEMENTWISE:
        yield
        return
    state, lists = optimizer.state, [group["params"] for group in optimizer.param_groups]
    stand_ins = {each: _stand_in(each) for parameters in lists for each in parameters if each.grad is not None}
    optimizer.state = defaultdict(dict)
    for parameter, part in stand_ins.items():
        optimizer.state[part] = {name: sharded.local(value) for name, value in state.get(parameter, {}).items()}
    for group, parameters in zip(optimizer.param_groups, lists, strict=True):
        group["params"] = [stand_ins[each] for each in parameters if each in stand_ins]
    try:
        yield
    finally:
        stepped, optimizer.state = optimizer.state, state
        for group, parameters in zip(optimizer.param_groups, lists, strict=True):
            group["params"] = parameters
        for parameter, part in stand_ins.items():
            while stepped[part]:  # each is freed as soon as it is copied
                name = next(iter(stepped[part]))
                _keep(state[parameter], name, stepped[part].pop(name), parameter)


def _stand_in(parameter: Tensor) -> Tensor:
    if not sharded.is_sharded(parameter):
        return parameter
    part = sharded.local(parameter)
    part.grad = sharded.local(parameter.grad)
    return part


def _keep(state: dict[str, Any], name: str, value: Any, parameter: Tensor) -> None:
    if not (sharded.is_sharded(parameter) and isinstance(value, Tensor) and value.dim()):
        state[name] = value
    elif not sharded.is_sharded(state.get(name)):  # otherwise it has been changed in place
        state[name] = sharded.spread_like(parameter, value)
