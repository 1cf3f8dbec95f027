"""How a job's processes divide the model and the data. This is arithmetic only."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, Literal, NamedTuple

from paceline.config.errors import PacelineError
from paceline.config.settings import Config


@dataclass(frozen=True, kw_only=True)
class Parallelism:
    """The degrees multiply to the number of processes. What is left as None comes from the other settings."""

    replicate: int | None = None
    """Copies of the model, each with data of its own. By default, all the processes that are left."""
    shard: int | Literal["all", "machine"] | None = None
    """Processes that each keep a part of the weights, gradients and optimizer state, and have data of their own."""
    tensor: int | None = None
    """Processes that each compute a part of every planned layer, on the same data."""
    context: int | None = None
    """Processes that each compute a part of the sequence, on the same data. They also share the weights as shards."""
    blocks: Sequence[str | type] | str | type | None = None
    """The classes or paths of the modules that are sharded, recomputed or compiled one at a time."""
    cpu_offload: bool | None = None
    """Keep the shards in the host's memory."""
    tensor_plan: Mapping[str, Any] | None = None
    """A style for each module path. By default, a transformers model's own plan."""


class Degrees(NamedTuple):
    """Ranks count along `tensor` first, so that the processes which talk most are neighbours."""

    replicate: int = 1
    shard: int = 1
    context: int = 1
    tensor: int = 1

    @property
    def splits_model(self) -> bool:
        return self.shard * self.context * self.tensor > 1

    def teams(self, *names: str) -> list[list[int]]:
        """The sets of ranks that differ only along the named dimensions."""
        teams: dict[tuple[int, ...], list[int]] = {}
        for rank, place in enumerate(product(*map(range, self))):
            fixed = tuple(at for name, at in zip(self._fields, place, strict=True) if name not in names)
            teams.setdefault(fixed, []).append(rank)
        return list(teams.values())

    def describe(self) -> str:
        return " x ".join(f"{name} {degree}" for name, degree in self._asdict().items() if degree > 1)


def fit_degrees(size: int, local_size: int, config: Config) -> Degrees:
    replicate, shard, peers = config.replicate, config.shard, config.context * config.tensor
    if isinstance(shard, str):
        shard = max((local_size if shard == "machine" else size // (replicate or 1)) // peers, 1)
    given = Degrees(replicate or 1, shard, config.context, config.tensor)
    needed = math.prod(given)
    if size % needed or (replicate is not None and needed != size):
        raise PacelineError(
            f"The layout {given.describe() or 'replicate 1'} takes {'a multiple of ' * (replicate is None)}{needed} "
            f"processes, but the job has {size}. Launch that many, or give shard='all' to use whatever there are."
        )
    return given._replace(replicate=size // (shard * peers))
