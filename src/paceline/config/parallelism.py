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
    pipeline: int | None = None
    """Processes that each have some of the blocks, and pass micro-batches of the same data from one to the next."""
    split_points: Sequence[str] | str | None = None
    """The paths of the blocks that begin a pipeline's later stages. By default, the stages are of about one size."""
    schedule: Literal["1f1b", "gpipe", "interleaved"] | None = None
    micro_batches: int | None = None
    blocks: Sequence[str | type] | str | type | None = None
    """The classes or paths of the modules that are sharded, recomputed or compiled one at a time."""
    cpu_offload: bool | None = None
    """Keep the shards in the host's memory."""
    tensor_plan: Mapping[str, Any] | None = None
    """A style for each module path. By default, a transformers model's own plan."""


class Degrees(NamedTuple):
    """Ranks count along `tensor` first, so that the processes which talk most are neighbours."""

    pipeline: int = 1
    replicate: int = 1
    shard: int = 1
    context: int = 1
    tensor: int = 1

    @property
    def splits_model(self) -> bool:
        return self.cuts_weights or self.pipeline > 1

    @property
    def cuts_weights(self) -> bool:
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
        stage = size // config.pipeline
        shard = max((min(local_size, stage) if shard == "machine" else stage // (replicate or 1)) // peers, 1)
    given = Degrees(config.pipeline, replicate or 1, shard, config.context, config.tensor)
    needed = math.prod(given)
    if size % needed or (replicate is not None and needed != size):
        raise PacelineError(
            f"The layout {given.describe() or 'replicate 1'} takes {'a multiple of ' * (replicate is None)}{needed} "
            f"processes, but the job has {size}. Launch that many, or give shard='all' to use whatever there are."
        )
    for name in {"split_points", "schedule", "micro_batches"} & config.sources.keys():
        if "pipeline" not in config.sources:
            raise PacelineError(f"{config.sources[name]} is for a pipeline, but there is none. Set pipeline too.")
    return given._replace(replicate=size // (config.pipeline * shard * peers))


def count_stages(config: Config) -> int:
    """Interleaving gives each process two stages, or as many as the split points make."""
    processes, interleaves = config.pipeline, config.schedule == "interleaved"
    stages = len(config.split_points) + 1 if config.split_points else processes * (1 + interleaves)
    if stages % processes or (stages > processes) != interleaves:
        wanted = f"{2 * processes}, {3 * processes} and so on" if interleaves else processes
        raise PacelineError(
            f"{stages - 1} split points make {stages} stages, but pipeline {processes} with the schedule "
            f"{config.schedule} takes {wanted}."
        )
    return stages
