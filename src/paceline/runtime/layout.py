"""A job's processes, arranged by the degrees of parallelism."""

from functools import cached_property
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist

from paceline.config import internals
from paceline.config.errors import PacelineError, require_same
from paceline.config.parallelism import fit_degrees
from paceline.config.settings import Config
from paceline.runtime.team import CPU, Team
from paceline.runtime.world import World

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


class Layout:
    def __init__(self, world: World, device: torch.device, config: Config) -> None:
        self.world, self.device = world, device
        sizes = world.size, world.placement.local_size
        degrees = world.exchange_result("Accelerator()", lambda: fit_degrees(*sizes, config))
        require_same("the layout", degrees, "Give all the same degrees. shard='machine' needs machines of one size.")
        self.degrees = degrees[0]
        if config.cpu_offload and "shard" not in config.sources:
            raise PacelineError(f"{config.sources['cpu_offload']} offloads shards, but there are none. Set shard too.")
        self.data = self._team("replicate", "shard")
        """One process for each share of a batch, this one among them."""
        self.peers = self._team("context", "tensor")
        """The processes that work on this one's share, in the same blocks."""
        self.pipeline = self._team("pipeline")
        """One process for each part of the blocks."""
        self.stage = self._team("replicate", "shard", "context", "tensor")
        """The processes that have the same blocks."""
        self.context, self.tensor = self._team("context"), self._team("tensor")
        self.summing = self._team("replicate", "shard", "context")
        """The processes whose gradients FSDP adds up."""
        world.streams.rank = self.data.rank

    @property
    def data_ranks(self) -> list[int]:
        """Each process's place in `data`."""
        return [rank % self.stage.size // self.peers.size for rank in range(self.world.size)]

    @cached_property
    def mesh(self) -> "DeviceMesh":
        """Made of the teams' own groups, so that shared memory compares torch's calls with Paceline's."""
        from torch.distributed.device_mesh import DeviceMesh

        teams = {"replicate": self._team("replicate"), "shard": self._team("shard", "context"), "tensor": self.tensor}
        groups = [team.group(self.device) for team in teams.values()]
        ranks = torch.tensor(self.stage.members, device=CPU).view([team.size for team in teams.values()])
        mesh = DeviceMesh.from_group(groups, self.device.type, ranks, mesh_dim_names=tuple(teams))
        self.world.cleanup.callback(internals.forget_mesh, mesh)
        return mesh

    def _team(self, *names: str) -> Team:
        teams = self.degrees.teams(*names)
        if len(teams) == 1:
            return self.world
        team = _Part(self.world, teams)
        for device in (CPU, self.device) if team.size > 1 else ():
            team.group(device)
        return team


class _Part(Team):
    def __init__(self, world: World, teams: list[list[int]]) -> None:
        self.members = next(team for team in teams if world.rank in team)
        self.rank, self.size = self.members.index(world.rank), len(self.members)
        self.streams, self.signals = world.streams, world.signals
        self._world, self._teams = world, tuple(map(tuple, teams))

    @property
    def whole(self) -> Team:
        return self._world

    def group(self, device: torch.device, purpose: str = "") -> dist.ProcessGroup:
        return self._world.group(device, purpose, self._teams)
