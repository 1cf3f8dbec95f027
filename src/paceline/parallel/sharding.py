"""Sharding a model with FSDP2, and holding it to the one-process result."""

from collections import Counter
from collections.abc import Collection, Mapping
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from paceline.config import internals
from paceline.config.settings import Config
from paceline.parallel import guards
from paceline.parallel.blocks import uses
from paceline.parallel.entrances import Entrances
from paceline.parallel.listening import Listener
from paceline.runtime.layout import Layout
from paceline.runtime.team import Team
from paceline.tensors.elsewhere import is_elsewhere
from paceline.tensors.patch import class_named_like
from paceline.tensors.replacing import replacing_parameters

_MARK = "_paceline_is_whole"


def keep_whole(parameter: Tensor) -> None:
    setattr(parameter, _MARK, True)


def shard(
    model: nn.Module, blocks: Mapping[str, nn.Module], layout: Layout, config: Config, listener: Listener
) -> list[guards.Unit]:
    """Each block is gathered while it runs. The rest of the model is gathered for the whole pass."""
    from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard

    mesh = layout.mesh["replicate", "shard"] if layout.degrees.replicate > 1 else layout.mesh["shard"]
    policy = CPUOffloadPolicy(pin_memory=layout.device.type != "cpu") if config.cpu_offload else OffloadPolicy()
    whole, units, own_blocks = _unfit(model), [], untied(model, blocks)
    for parameter in (each for each in model.parameters() if not (each.is_contiguous() or is_elsewhere(each))):
        parameter.data = parameter.data.contiguous()
    for name, unit in (own_blocks | {"the model": model}).items():
        kind = type(unit)
        units.append(guards.Unit(name, unit))
        with replacing_parameters(unit):
            # Left to itself the model would stay gathered after a forward, and `parameters()` would be other objects.
            sharded: Any = fully_shard(
                unit, mesh=mesh, reshard_after_forward=True, offload_policy=policy, ignored_params=whole
            )
        unit.__class__ = _renamed(type(unit), kind)  # type: ignore[arg-type]
        sharded.set_force_sum_reduction_for_comms(True)
        # The weights of a loss add up to one already. But outside the blocks, each has the whole sequence's gradient.
        divisor = layout.summing.size if config.conventions.averages else layout.context.size if unit is model else 1
        sharded.set_gradient_divide_factor(float(divisor))
        for group in internals.fsdp_groups(unit):
            _supervise(group, name, layout.summing, listener)
    if layout.degrees.context == layout.degrees.pipeline == 1:  # these rest on the model's own forward
        Entrances(model, units[-1], own_blocks.values())
    return units


@cache
def _renamed(sharded: type, plain: type) -> Any:
    """FSDP's own class also serves modules that the script shards itself, so it is copied."""
    return class_named_like(plain, sharded.__bases__, vars(sharded))


def _unfit(model: nn.Module) -> set[nn.Parameter]:
    """What FSDP cannot take stays whole on every process, and is summed as in any other model."""
    sparse = {
        each.weight for each in model.modules() if isinstance(each, nn.Embedding | nn.EmbeddingBag) and each.sparse
    }
    sizes: Counter[torch.dtype] = Counter()
    for parameter in model.parameters():
        sizes[parameter.dtype] += parameter.numel() * parameter.requires_grad
    usual = max(sizes, key=sizes.__getitem__, default=None)
    return {
        each
        for each in model.parameters()
        if each in sparse
        or hasattr(each, _MARK)
        or is_elsewhere(each)
        or not (each.dim() and each.numel() and each.is_floating_point())
        or (each.requires_grad and each.dtype != usual)
    }


def untied(model: nn.Module, blocks: Mapping[str, nn.Module]) -> dict[str, nn.Module]:
    """A block that shares a weight with something outside it is gathered with the model."""
    everywhere = uses(model)
    inside = {name: uses(block) for name, block in blocks.items() if block is not model}
    return {name: blocks[name] for name, own in inside.items() if own and all(everywhere[k] == own[k] for k in own)}


def _supervise(group: Any, name: str, team: Team, listener: Listener) -> None:
    """FSDP's collectives are nameless, so processes in different blocks of one size would mix their weights."""

    def before_gathering() -> None:
        team.exchange(f"gathering the sharded weights of {name}", None)

    def before_summing(parameters: list[Tensor]) -> None:
        """Any set of parameters may have been used. All must send those that any has a gradient for."""
        own = [at for at, each in enumerate(parameters) if each.grad is not None and not listener.is_filler]
        used: Collection[int] = set().union(*team.exchange(f"summing the sharded gradients of {name}", own))
        for at in set(range(len(parameters))).difference(own):
            parameters[at].grad = torch.zeros_like(parameters[at]) if at in used else None

    internals.watch_fsdp_group(group, before_gathering, before_summing)
