"""Cutting and joining sequences under autograd, and attention over their parts."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from paceline.config.errors import PacelineError
from paceline.runtime.team import Team


class Attention(TorchFunctionMode):
    def __init__(self, team: Team, lengths: list[int], must_be_causal: bool = False) -> None:
        self.has_run = False
        self._team, self._lengths, self._must_be_causal = team, lengths, must_be_causal

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self._attend if function is F.scaled_dot_product_attention else function)(*args, **(kwargs or {}))

    def _attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        **options: Any,
    ) -> Tensor:
        from torch.nn.attention.bias import causal_lower_right

        if self._must_be_causal and not is_causal:
            raise PacelineError("When the script cuts the sequence, attention must be causal and have no mask.")
        team, lengths = self._team, self._lengths
        start, end = sum(lengths[: team.rank]), sum(lengths[: team.rank + 1])
        if torch.is_autocast_enabled(kind := query.device.type) and query.dtype != torch.float64:
            # The causal mask's own code runs before autocast does, and refuses mixed dtypes.
            query, key, value = (each.to(torch.get_autocast_dtype(kind)) for each in (query, key, value))
        key, value = (Whole.apply(each, each.dim() - 2, lengths, team, True) for each in (key, value))
        if attn_mask is not None and attn_mask.shape[-2] == sum(lengths):
            attn_mask = attn_mask[..., start:end, :]
        self.has_run = True
        if is_causal:
            key, value, attn_mask = key[..., :end, :], value[..., :end, :], causal_lower_right(end - start, end)
        return F.scaled_dot_product_attention(query, key, value, attn_mask, dropout_p, **options)


class Part(torch.autograd.Function):
    """This process's positions of a tensor that all have. Each gets the gradient for all positions."""

    @staticmethod
    def forward(ctx: Any, whole: Tensor, team: Team) -> Tensor:
        parts = whole.tensor_split(team.size, 1)
        ctx.lengths, ctx.team = [part.shape[1] for part in parts], team
        return parts[team.rank].clone(memory_format=torch.contiguous_format)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _join(gradient, 1, ctx.lengths, ctx.team), None


class Scaled(torch.autograd.Function):
    """The blocks' gradients are summed over the processes, so if each has computed all, each adds its fraction."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, factor: float) -> Tensor:
        ctx.factor = factor
        return tensor.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient * ctx.factor, None


class Whole(torch.autograd.Function):
    """All positions. If each process makes its own use of them, their gradients `add_up`; otherwise they are equal."""

    @staticmethod
    def forward(ctx: Any, part: Tensor, dim: int, lengths: list[int], team: Team, add_up: bool) -> Tensor:
        ctx.options = dim, lengths, team, add_up
        return _join(part, dim, lengths, team)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        dim, lengths, team, add_up = ctx.options
        if add_up:
            gradient = gradient.clone(memory_format=torch.contiguous_format)
            dist.all_reduce(gradient, group=team.group(gradient.device))
        return torch.split(gradient, lengths, dim)[team.rank], None, None, None, None


def _join(part: Tensor, dim: int, lengths: Sequence[int], team: Team) -> Tensor:
    padded = F.pad(part, (0, 0) * (part.dim() - dim - 1) + (0, max(lengths) - part.shape[dim])).contiguous()
    parts = [torch.empty_like(padded) for _ in lengths]
    dist.all_gather(parts, padded, team.group(part.device))
    return torch.cat([each.narrow(dim, 0, length) for each, length in zip(parts, lengths, strict=True)], dim)
