"""The parts of a run that the drop-in saves, and the files of its models and optimizers."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from paceline.checkpoint import distributed, export
from paceline.checkpoint.storage import LocalFolder
from paceline.config.settings import Config
from paceline.data.turns.loader import LoaderInTurn
from paceline.runtime.team import Alone, Team
from paceline.state import modules
from paceline.state.checkpoints import Checkpoints
from paceline.state.run import Run
from paceline.tensors import nested, sharded, weights
from paceline.tensors.optimizers import keys_in, parameters_of
from paceline.training.unweighted import UnweightedEngine


@dataclass
class Members(Run):
    """The script and its hooks choose them, and may leave out some that are prepared."""

    engine: UnweightedEngine
    models: list[nn.Module] = field(default_factory=list)
    optimizers: list[Optimizer] = field(default_factory=list)
    schedulers: list[Any] = field(default_factory=list)
    loaders: list[LoaderInTurn] = field(default_factory=list)

    @property
    def objects(self) -> list[Any]:
        return self.registered

    @property
    def is_spread(self) -> bool:
        return bool(self.engine.zero or self.engine.layout.degrees.splits_model)

    @property
    def team(self) -> Team:
        """A script may save or load on one process alone, unless the state is spread."""
        return self.engine.world if self.is_spread else Alone(self.engine.world)

    def members(self) -> dict[str, list[Any]]:
        return {key: getattr(self, key) for key in ("models", "optimizers", "schedulers", "objects")}

    def own_format(self) -> Checkpoints:
        """For what DeepSpeed holds, which no one process need have room for."""
        prepared = self.preparer.models, self.engine.optimizers, self.preparer.schedulers
        return Checkpoints(
            Members(self.engine, self.preparer, [], None, *prepared), self.engine.layout.device, Config()
        )

    def unknown_schedulers(self) -> list[str]:
        """Trainer saves its own."""
        return []


def by_name(optimizer: Optimizer, models: list[nn.Module]) -> dict[str, Any]:
    """Its state under the parameters' names, as FSDP's files have it."""
    state = optimizer.state_dict()
    names = {id(each): modules.plain_name(name) for model in models for name, each in model.named_parameters()}
    keys = keys_in(state)
    named = {key: names.get(id(each), f"bare.{key}") for key, each in zip(keys, parameters_of(optimizer), strict=True)}
    if len(set(named.values())) < len(named):  # two models have a name in common
        named = {key: f"{name}#{key}" for key, name in named.items()}
    groups = [group | {"params": [named[key] for key in group["params"]]} for group in state["param_groups"]]
    return state | {"state": {named[key]: entry for key, entry in state["state"].items()}, "param_groups": groups}


def write_spread(team: Team, key: str, state: Mapping[str, Any], path: Path, is_writer: bool) -> None:
    """Whole into a file, or in shards into a folder: a path without a suffix. All processes take part."""
    if not path.suffix:
        distributed.write(team, {key: state}, path)
        return
    gathered: dict[Any, Tensor] = {}

    def gather(tensor: Tensor) -> Tensor:
        if sharded.is_sharded(tensor) and (identity := sharded.identity(tensor)) not in gathered:
            whole = sharded.whole(tensor)
            gathered[identity] = whole if is_writer else tensor
        return gathered[sharded.identity(tensor)] if sharded.is_sharded(tensor) else tensor

    state = nested.map_tensors(gather, state)
    if is_writer:
        write_file(state, path)


def write_file(state: Any, path: Path) -> None:
    if path.suffix == ".safetensors":
        LocalFolder(path.parent).write(path.name, weights.file_pieces(*export.tied_once(state)))
    else:
        torch.save(state, path)
