"""The gradients of weights that every stage has, such as a tied embedding, to which each stage adds its part."""

from collections.abc import Sequence

import torch
from torch import Tensor

from paceline.parallel.buckets import sum_in_place
from paceline.parallel.gradients import sum_sparse
from paceline.runtime.team import Team
from paceline.tensors import elsewhere, sharded


def sum_over_stages(team: Team, parameters: Sequence[Tensor], gradients: dict[int, Tensor]) -> None:
    own = {number: each.is_sparse for number, each in gradients.items() if not elsewhere.is_staged(parameters[number])}
    sides = team.exchange("summing gradients over the stages", own)
    sparse = {number for side in sides for number, is_sparse in side.items() if is_sparse}
    dense = sorted(set().union(*sides) - sparse)
    for number in set(dense) - own.keys():
        gradients[number] = torch.zeros_like(parameters[number])
    sum_in_place(team, [sharded.local(gradients[number]) for number in dense])
    for number in sorted(sparse):
        gradients[number] = sum_sparse(team, gradients.get(number))
