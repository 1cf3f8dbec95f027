"""`gather`, `gather_for_metrics`, `reduce` and `split_between_processes`."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from paceline.config.errors import PacelineError, require_same
from paceline.data.loops import Loops
from paceline.data.merging import ByRank, InDataOrder, like_the_first, merge, require_joinable
from paceline.data.shares import Layout, Share, even_sizes, even_slice
from paceline.runtime import collectives
from paceline.runtime.differentiable import gather_rows
from paceline.runtime.parcels import exchange_values
from paceline.runtime.team import Team
from paceline.tensors import nested


def gather(team: Team, loops: Loops, value: Any) -> Any:
    parts, shares = zip(*exchange_values(team, "gather", lambda: (value, loops.share_of(value))), strict=True)
    return merge(parts, team.rank, _by_rank(shares))


def gather_with_gradients(team: Team, loops: Loops, value: Any) -> Any:
    def report() -> tuple[list[Tensor], bool]:
        leaves = list(nested.leaves(value))
        if not all(isinstance(leaf, Tensor) for leaf in leaves):
            raise PacelineError("gather(grad=True) takes only tensors. Gather other values in a call of their own.")
        shapes = [torch.atleast_1d(leaf.detach()).to("meta") for leaf in leaves]
        return shapes, loops.is_real(loops.share_of(value))

    shapes, real = zip(*team.exchange_result("gather(grad=True)", report), strict=True)
    require_same("how many tensors to gather", [len(each) for each in shapes], "Pass the same nesting.")
    columns = zip(*shapes, strict=True)

    def gather_tensor(tensor: Tensor) -> Tensor:
        column = next(columns)
        require_joinable(column, "value")
        rows = [len(shape) * is_real for shape, is_real in zip(column, real, strict=True)]
        tensor = torch.atleast_1d(tensor)
        return tensor if team.size == 1 else gather_rows(team, tensor, rows, real[team.rank])

    return nested.map_tensors(gather_tensor, value)


def gather_for_metrics(team: Team, loops: Loops, value: Any, may_be_any: bool = False) -> Any:
    """With `may_be_any`, rows that no loop explains are joined in rank order, and not refused."""
    parts = exchange_values(team, "gather_for_metrics", lambda: value)
    running, ended = loops.running(), loops.just_ended()
    loops.mind_filler()
    if team.size == 1 or not (running or ended):
        return merge(parts, team.rank, _by_rank([loops.origin(value)] * team.size))

    def tiers() -> Iterator[list[Layout]]:
        """The runs of batches that the value may come from, the likeliest first."""
        fresh = [loop for loop in ended if not loop.is_spent]
        # A loop that was left early may have handed out a batch that was never used.
        cut_short = [Layout(loop.shares[:-1]) for loop in fresh if not loop.is_complete and loop.shares[1:]]
        yield [loop.whole() for loop in fresh] + cut_short
        yield [Layout(loop.shares[-1:]) for loop in running]
        yield [loop.whole() for loop in running if not ended]
        yield from ([loop.whole()] for loop in ended if loop.is_spent)
        yield [loop.whole().one_per_batch() for loop in fresh]
        yield [Layout([share]) for loop in ended[:1] if (share := loop.shares[-1]).sizes == share.held]

    # Within a batch, rows need no explaining, as long as it is clear which processes ran filler.
    current = [] if ended else [loop.shares[-1] for loop in running]
    clear = len({tuple(map(bool, share.sizes)) for share in current}) == 1
    fallback = _by_rank([current[-1]] * team.size) if clear else _by_rank([None] * team.size) if may_be_any else None
    for loop in ended or running:
        loop.was_used = True
    order = InDataOrder(lambda: filter(None, tiers()), loops, fallback)
    return merge(parts, team.rank, like_the_first(order, loops) if may_be_any else order)


def reduce(team: Team, loops: Loops, value: Any, reduction: str, scale: float) -> Any:
    def is_real() -> bool:
        if (share := loops.share_of(value)) is not None:
            loops.mind_filler()
        elif reduction in ("sum", "mean"):
            loops.require_no_filler_in_totals()
        return loops.is_real(share)

    return collectives.reduce(team, value, reduction, scale, is_real)


def _by_rank(shares: Any) -> ByRank:
    """From each process's idea of the current share, which it may not have."""
    if any(share is None for share in shares):
        return ByRank([True] * len(shares), None)
    real = [not share.is_filler(rank) for rank, share in enumerate(shares)]
    return ByRank(real, [share.held[rank] for rank, share in enumerate(shares)])


@contextmanager
def split_between_processes(team: Team, loops: Loops, inputs: Any, pad: bool) -> Iterator[Any]:
    own, share = own_part(team, inputs, pad)
    loop = loops.begin(loops)
    loops.deliver(loop, share, None, is_last=False)
    try:
        yield own
    finally:
        loops.end(loop, is_complete=True)


def own_part(team: Team, inputs: Any, pad: bool) -> tuple[Any, Share]:
    total = _length(inputs)
    sizes = even_sizes(total, team.size)
    held = (sizes[0],) * team.size if pad else sizes
    indices = list(range(total)[even_slice(total, team.size, team.rank)])
    indices += [total - 1] * (held[team.rank] - len(indices))
    return _select(inputs, indices), Share(sizes, held)


def _length(inputs: Any) -> int:
    if isinstance(inputs, Mapping):
        lengths = {key: _length(item) for key, item in inputs.items()}
        if len(set(lengths.values())) > 1:
            raise PacelineError(f"split_between_processes needs values of one length, but got {lengths}.")
        return next(iter(lengths.values()), 0)
    if isinstance(inputs, str) or not hasattr(inputs, "__getitem__") or getattr(inputs, "ndim", 1) == 0:
        raise PacelineError(
            f"split_between_processes needs a list, tuple, tensor or dict of them, but got {type(inputs).__name__}."
        )
    return len(inputs)


def _select(inputs: Any, indices: list[int]) -> Any:
    if isinstance(inputs, Mapping):
        return nested.rebuild(inputs, {key: _select(item, indices) for key, item in inputs.items()})
    if isinstance(inputs, nested.ARRAYS):
        return inputs[indices]
    if hasattr(inputs, "select"):  # a Hugging Face dataset
        return inputs.select(indices)
    items = [inputs[index] for index in indices]
    return tuple(items) if isinstance(inputs, tuple) else items
