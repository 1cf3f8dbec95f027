"""Context parallelism as Accelerate has it: the script cuts its batch, and each process's loss is that of its part."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from paceline.config import internals
from paceline.config.errors import PacelineError
from paceline.parallel import caches, positions
from paceline.runtime.team import Team
from paceline.tensors.patch import ForwardPatch

_cut_among: list[Team] = []


def attend_across(model: nn.Module, blocks: Mapping[str, nn.Module], team: Team) -> None:
    model.register_forward_pre_hook(_drop_mask, prepend=True, with_kwargs=True)
    for block in blocks.values():
        _Across(block, team)


@contextmanager
def cutting(team: Team, tensors: Sequence[Tensor], dims: Sequence[int], left_cut: Collection[Tensor]) -> Iterator[None]:
    """In this context each tensor is only this process's positions."""
    wholes = {tensor: (tensor.data, dim) for tensor, dim in zip(tensors, dims, strict=True)}
    for whole, dim in wholes.values():
        if whole.shape[dim] % team.size or whole.shape[dim] < 2 * team.size:
            raise PacelineError(
                f"A sequence of {whole.shape[dim]} cannot be cut into {team.size} equal parts of 2 or more. Pad it."
            )
    for tensor, (whole, dim) in wholes.items():
        tensor.data = whole.chunk(team.size, dim)[team.rank].contiguous()
    _cut_among.append(team)
    try:
        yield
    finally:
        _cut_among.pop()
        for tensor in wholes.keys() - set(left_cut):
            tensor.data = wholes[tensor][0]


def _drop_mask(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    """Under causal attention, padding at the end needs no mask. A part of any other would be wrong."""
    if not _cut_among or (mask := kwargs.get("attention_mask")) is None:
        return None
    team = _cut_among[-1]
    lengths = team.exchange("a mask of a part of the sequence", mask.shape[-1])
    if mask.dim() != 2 or (positions.Whole.apply(mask.long(), 1, lengths, team, False).diff() > 0).any():
        raise PacelineError("Context parallelism takes no attention mask but that of padding at the end.")
    return args, kwargs | {"attention_mask": None}


class _Across(ForwardPatch):
    def __init__(self, block: nn.Module, team: Team) -> None:
        super().__init__(block)
        self._team, self._was_cut = team, False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not internals.inside_backward():  # a recomputation must do as the first run did
            self._was_cut = bool(_cut_among)
        if not self._was_cut:
            return self.inner(*args, **kwargs)
        hidden = args[0] if args else kwargs["hidden_states"]
        plain_args, plain_kwargs = caches.removed(args, kwargs)
        lengths = self._team.exchange("a block on a part of the sequence", hidden.shape[1])
        with (attention := positions.Attention(self._team, lengths, must_be_causal=True)):
            output = self.inner(*plain_args, **plain_kwargs)
        if not attention.has_run:
            raise PacelineError(f"{type(self.module).__name__} must use F.scaled_dot_product_attention to be split.")
        return output
