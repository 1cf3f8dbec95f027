"""BatchNorm over the global batch, on any device."""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from paceline.config import internals
from paceline.parallel.buffers import Buffers
from paceline.runtime.differentiable import gather_rows
from paceline.runtime.team import Team
from paceline.tensors.patch import ForwardPatch


class Context(Protocol):
    """What a layer needs to know about the forward that it is part of."""

    def is_real(self) -> bool: ...

    def leads_to_backward(self) -> bool: ...


class GlobalBatchNorm(ForwardPatch):
    """Runs the layer's own forward and replaces only `F.batch_norm` in it, so that subclasses work too."""

    can_be_left_out = True

    def __init__(self, module: nn.Module, team: Team, buffers: Buffers, context: Context) -> None:
        super().__init__(module)
        self._team, self._buffers, self._context = team, buffers, context

    @internals.never_compiled  # type: ignore[untyped-decorator]
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module, forward = self.module, self.inner
        if not module.training and module.running_mean is not None and not _has_narrower_weights(module):
            return forward(*args, **kwargs)
        if type(module) is nn.SyncBatchNorm:  # its own forward refuses the CPU, and counts filler
            forward = partial(internals.BatchNorm.forward, module)
        if not self._context.leads_to_backward():
            with _Replacing(partial(_batch_norm, None, True)):
                return forward(*args, **kwargs)
        normalise = partial(_batch_norm, self._team, self._context.is_real())
        with self._buffers.moving_alike(module), _Replacing(normalise):
            return forward(*args, **kwargs)


class _Replacing(TorchFunctionMode):
    def __init__(self, batch_norm: Callable[..., Tensor]) -> None:
        self._batch_norm = batch_norm

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self._batch_norm if function is F.batch_norm else function)(*args, **(kwargs or {}))


class _Moments(torch.autograd.Function):
    """Each channel's mean and biased variance. `torch.var_mean` is several times slower on images."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        mean, variance = torch.batch_norm_update_stats(input.to(dtype), None, None, 0.0)
        ctx.save_for_backward(input, mean)
        return mean, variance

    @staticmethod
    def backward(ctx: Any, of_mean: Tensor, of_variance: Tensor) -> tuple[Tensor, None]:
        input, mean = ctx.saved_tensors
        count = input.numel() // input.shape[1]
        slope = of_variance * (2 / count)
        return _affine(input, slope, of_mean / count - slope * mean), None


def _batch_norm(
    team: Team | None,
    real: bool,
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """`F.batch_norm` over all processes of `team`, or over this one's share, however small."""
    if not training:
        weight, bias = (each if each is None else each.to(running_mean) for each in (weight, bias))
        return F.batch_norm(input, running_mean, running_var, weight, bias, training, momentum, eps)
    dtype = torch.promote_types(input.dtype, torch.float32)
    values = input.numel() // input.shape[1]
    if values:
        mean, variance = _Moments.apply(input, dtype)
    else:  # zeros, but tied to the graph, so that backward joins the other processes' collective
        mean = variance = input.transpose(0, 1).flatten(1).sum(1, dtype=dtype)
    count = torch.full_like(mean, values)
    if team is not None:
        own = torch.stack([count, mean, variance])[None]
        counts, means, variances = gather_rows(team, own, [1] * team.size, real).unbind(1)
        count = counts.detach().sum(0)
        weights = counts.detach() / count.clamp(min=1)
        mean = (weights * means).sum(0)
        variance = (weights * (variances + (means - mean).square())).sum(0)
    if running_mean is not None and running_var is not None:
        with torch.no_grad():
            rate = (count > 1).to(dtype) * momentum  # one value says nothing about the variance
            for running, value in (
                (running_mean, mean),
                (running_var, variance * count / (count - 1).clamp(min=1)),
            ):
                running.add_((rate * (value - running)).to(running.dtype))
    scale = torch.rsqrt(variance + eps)
    scale = scale if weight is None else scale * weight
    return _affine(input, scale, -mean * scale if bias is None else bias - mean * scale)


def _has_narrower_weights(layer: Any) -> bool:
    """As DeepSpeed leaves them under mixed precision, and torch's own kernel refuses."""
    return layer.weight is not None and layer.weight.dtype != layer.running_mean.dtype


def _affine(input: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    """As BatchNorm with a mean of 0 and a variance of 1, whose backward takes fewer passes than a product's."""
    zeros, ones = torch.zeros_like(scale), torch.ones_like(scale)
    return torch.batch_norm(input, scale, shift, zeros, ones, False, 0.0, 0.0, False)


def use_global_statistics(model: nn.Module, team: Team, buffers: Buffers, context: Context) -> None:
    for module in model.modules():
        if isinstance(module, internals.BatchNorm):
            GlobalBatchNorm(module, team, buffers, context)
