"""Using torch's fused optimizer kernels where they give the default's result."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Optimizer

# In lower precision the fused kernels round differently, and fused SGD is plainly wrong on the CPU.
_DTYPES = (torch.float32, torch.float64)
_SWITCHES = ("amsgrad", "maximize", "nesterov", "decoupled_weight_decay")


@contextmanager
def fusing(optimizer: Optimizer) -> Iterator[None]:
    """Fuse one step. The optimizer's settings, and so its `state_dict`, are the user's again afterwards."""
    fused: list[tuple[dict[str, Any], list[Tensor]]] = []
    if type(optimizer) in (Adam, AdamW, SGD):
        for group in optimizer.param_groups:
            stepping = [parameter for parameter in group["params"] if parameter.grad is not None]
            if stepping and _can_fuse(optimizer, group, stepping):
                fused.append((group, stepping))
                group["fused"] = True
    try:
        yield
    finally:
        for group, stepping in fused:
            group["fused"] = None
            # The kernels skip this, and autograd needs it to notice a graph with stale weights.
            torch.autograd.graph.increment_version(stepping)


def count_on_host(optimizer: Optimizer, state: dict[str, Any]) -> None:
    """A hook on `state_dict`. Plain Adam that loaded a count on a device would wait for it at every step."""
    for group in state.get("param_groups", ()) if type(optimizer) in (Adam, AdamW) else ():
        for key in () if group["fused"] or group["capturable"] else group["params"]:
            if isinstance(step := state["state"].get(key, {}).get("step"), Tensor) and not step.is_cpu:
                state["state"][key] = state["state"][key] | {"step": step.cpu()}  # the inner dict is the live one


def _can_fuse(optimizer: Optimizer, group: dict[str, Any], parameters: list[Tensor]) -> bool:
    if group["fused"] is not None or group["foreach"] is not None or group["differentiable"]:
        return False  # the user has chosen
    if group.get("capturable") or any(isinstance(value, Tensor) for value in (group["lr"], *group.get("betas", ()))):
        return False
    states = [optimizer.state.get(parameter) or {} for parameter in parameters]
    if type(optimizer) is SGD and len({state.get("momentum_buffer") is None for state in states}) > 1:
        return False  # the kernel starts the momentum of all parameters or of none
    if not all(map(_is_laid_out_alike, parameters, states)):
        return False
    switches = tuple(name for name in _SWITCHES if group.get(name))
    kind: Any = type(optimizer)
    kinds = {(parameter.dtype, parameter.device) for parameter in parameters}
    return all(dtype in _DTYPES and _matches_default(kind, switches, dtype, device) for dtype, device in kinds)


def _is_laid_out_alike(parameter: Tensor, state: dict[str, Any]) -> bool:
    """The kernels walk raw memory, so every tensor must hold its elements in the same order."""
    gradient = parameter.grad
    if type(parameter) not in (torch.nn.Parameter, Tensor) or gradient is None or gradient.is_sparse:
        return False
    strides = parameter.stride()
    if gradient.stride() != strides:
        return False
    for name, value in state.items():
        if name == "step":
            if value.device != parameter.device or value.dtype != torch.float32:
                state[name] = value.to(parameter.device, torch.float32)  # where the kernel counts
        elif isinstance(value, Tensor) and (value.is_sparse or value.stride() != strides):
            return False
    return parameter.is_contiguous() or parameter.is_contiguous(memory_format=torch.channels_last)


@cache
def _matches_default(kind: Any, switches: tuple[str, ...], dtype: torch.dtype, device: torch.device) -> bool:
    """Try both ways on a small problem, since the kernels differ by torch release and device."""
    options = dict.fromkeys(switches, True) | ({"momentum": 0.9} if kind is SGD else {})
    if kind is AdamW:
        options.pop("decoupled_weight_decay", None)
    results = []
    for fused in (None, True):
        parameter = torch.linspace(-1, 1, 67, dtype=dtype, device=device)  # some vectors, and a remainder
        try:
            optimizer = kind([parameter], lr=0.1, weight_decay=0.1, fused=fused, **options)
            for step in range(3):
                parameter.grad = (parameter * (step + 2)).cos()
                optimizer.step()
        except (RuntimeError, ValueError):
            return False
        results.append(parameter)
    tolerance = 16 * torch.finfo(dtype).eps
    return torch.allclose(results[0], results[1], rtol=tolerance, atol=tolerance)
