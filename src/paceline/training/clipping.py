"""Clipping the gradient of the whole batch."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from paceline.config import internals
from paceline.config.clock import clock
from paceline.config.errors import PacelineError
from paceline.runtime.parcels import exchange_values
from paceline.tensors import sharded
from paceline.tensors.elsewhere import is_staged
from paceline.tensors.replacing import current
from paceline.training.engine import Engine

_DOT_LENGTH = 2**22  # a dot product adds up in fp32, so its error grows with its length


@clock.optimizer.around
def clip_norm(engine: Engine, parameters: Any, max_norm: float, norm_type: float) -> Tensor:
    final = _with_final_gradients(engine, "clip_grad_norm_", parameters, max_norm)
    if final and engine.zero_window:
        return engine.zero_window.clip(final, float(max_norm), norm_type)
    norm, gradients = total_norm(engine, final, float(norm_type)), list(map(sharded.local, _gradient_values(final)))
    if not norm.is_cpu:  # reading the norm would make the host wait for the device
        scale = (max_norm / (norm + 1e-6)).clamp(max=1.0)
        for device, dtype in {(each.device, each.dtype) for each in gradients}:
            alike = [each for each in gradients if each.dtype == dtype and each.device == device]
            internals.scale_each(alike, scale.to(device))
    elif not (factor := max_norm / (norm.item() + 1e-6)) >= 1:
        internals.scale_each(gradients, factor)
    return norm


@clock.optimizer.around
def clip_value(engine: Engine, parameters: Any, limit: float) -> None:
    if engine.zero:
        raise PacelineError("DeepSpeed clips only by the norm. Use clip_grad_norm_.")
    final = _with_final_gradients(engine, "clip_grad_value_", parameters, limit)
    # Clamping would hide an overflow from the step that must be skipped for it.
    if engine.scaler is None or total_norm(engine, final).isfinite():
        for gradient in map(sharded.local, _gradient_values(final)):
            gradient.clamp_(-limit, limit)


def _gradient_values(parameters: Iterable[Tensor]) -> list[Tensor]:
    """Each gradient as a dense tensor that can be changed in place."""
    values = []
    for parameter in parameters:
        gradient = parameter.grad
        if gradient is not None and gradient.is_sparse:
            parameter.grad = gradient = gradient.coalesce()
            gradient = gradient.values()
        if gradient is not None:
            values.append(gradient.detach() if gradient.requires_grad else gradient)
    return values


def total_norm(engine: Engine, parameters: list[Tensor], norm_type: float = 2.0) -> Tensor:
    """The norm of the parameters' whole gradients, with the same bits on every process."""
    layout = engine.layout
    if not layout.degrees.splits_model or not any(sharded.is_sharded(each) or is_staged(each) for each in parameters):
        return _local_norm(_gradient_values(parameters), norm_type)
    if not norm_type > 0:
        raise PacelineError(f"norm_type is {norm_type}, but must be above 0 for a split model.")
    world, device = engine.world, layout.device
    by_count: dict[int, list[Tensor]] = {}
    for parameter in parameters:
        count = sharded.part_count(parameter) * (layout.pipeline.size if is_staged(parameter) else 1)
        by_count.setdefault(count, []).extend(filter(torch.numel, map(sharded.local, _gradient_values([parameter]))))
    # Each part is on as many processes, so each of them adds its fraction.
    own = torch.zeros((), dtype=torch.float64, device=device)
    for count, parts in by_count.items():
        norm = _local_norm(parts, norm_type).to(own)
        own = torch.maximum(own, norm) if norm_type == math.inf else own + norm**norm_type * (count / world.size)
    norms = torch.stack(exchange_values(world, "the norm of sharded gradients", lambda: own))
    total = norms.max() if norm_type == math.inf else norms.sum() ** (1 / norm_type)
    return total.to(torch.promote_types(parameters[0].dtype, torch.float32))


def _local_norm(gradients: list[Tensor], norm_type: float) -> Tensor:
    if gradients and norm_type == 2 and all(each.is_cpu and each.dtype == torch.float32 for each in gradients):
        # BLAS reads memory several times faster than torch's own norm does.
        flats = (each.reshape(-1) for each in gradients)
        pieces = (piece for flat in flats for piece in (flat.split(_DOT_LENGTH) if len(flat) > _DOT_LENGTH else [flat]))
        with torch.autocast("cpu", enabled=False):
            return torch.stack([piece.dot(piece) for piece in pieces]).sum().sqrt()
    return torch.nn.utils.get_total_norm(gradients, norm_type)


def _with_final_gradients(engine: Engine, call: str, parameters: Any, limit: float) -> list[Tensor]:
    """Nothing, in the middle of a window: only the whole window's gradient is clipped."""
    given = [parameters] if isinstance(parameters, Tensor) else parameters
    listed = list(given) if isinstance(given, Iterable) else [given]
    if not all(isinstance(each, Tensor) for each in listed):
        raise PacelineError(
            f"{call} needs parameters, such as model.parameters(), but got {type(parameters).__name__}."
        )
    listed = list(map(current, listed))
    if not listed:
        raise PacelineError(f"{call} got no parameters. A generator such as model.parameters() can be used only once.")
    if not isinstance(limit, int | float | Tensor) or not limit >= 0:
        raise PacelineError(f"{call} needs a limit of 0 or more, but got {limit!r}.")
    if not engine.window.is_closing:
        return []
    engine.finalise(call, listed)
    return listed
