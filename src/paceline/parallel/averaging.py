"""Making copies of a model equal again, after each has taken steps of its own."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from paceline.parallel.buckets import sum_in_place
from paceline.runtime import collectives
from paceline.runtime.parcels import exchange_values
from paceline.runtime.team import Team
from paceline.tensors import nested
from paceline.tensors.optimizers import parameters_of


def average_weights(team: Team, parameters: Sequence[Tensor]) -> None:
    team.exchange("averaging the weights for LocalSGD", None)
    sum_in_place(team, [each.data.div_(team.size) for each in parameters if each.requires_grad])


def take_over(team: Team, source: int, parameters: Sequence[Tensor], stateful: Sequence[Any]) -> None:
    """All get one process's trained weights, and the state of its optimizers and schedulers."""
    for parameter in (each for each in parameters if each.requires_grad):
        collectives.broadcast(team, parameter.data, source)
    for each in stateful:
        state = collectives.broadcast(team, each.state_dict() if team.rank == source else None, source)
        if team.rank != source:
            each.load_state_dict(nested.map_tensors(Tensor.clone, state))


def share_state(team: Team, optimizer: Optimizer) -> None:
    """Each parameter's state comes from the first process that has any. Not all of it could be averaged."""
    parameters = parameters_of(optimizer)
    having = team.exchange(
        "sharing optimizer state for LocalSGD", [bool(optimizer.state.get(each)) for each in parameters]
    )
    for parameter, column in zip(parameters, zip(*having, strict=True), strict=True):
        if any(column):
            own = optimizer.state[parameter] if column.index(True) == team.rank else None
            state = exchange_values(team, "optimizer state", lambda: own)[column.index(True)]  # noqa: B023
            optimizer.state[parameter] = own or nested.map_tensors(Tensor.clone, state)
