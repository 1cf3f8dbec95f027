"""Which stage has which of a model's modules, and dropping the weights of the others."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

import torch
from torch import nn

from paceline.config.errors import PacelineError, suggest
from paceline.parallel import blocks, empty, guards
from paceline.parallel.pipeline.plans import first_blocks
from paceline.tensors import elsewhere


def assign(model: nn.Module, names: Sequence[str], split_points: Sequence[str], stages: int) -> dict[str, int]:
    """A stage for the path of each block. Empty if the model has no blocks, and so stays whole on every stage."""
    found, modules = blocks.find_blocks(model, names), dict(model.named_modules())
    points = split_points if all(each in modules for each in split_points) else ()
    if not names and not found.keys() >= set(points):
        found = _siblings(modules, points)
    if not found:
        return {}
    if len(found) < stages:
        raise PacelineError(
            f"The pipeline has {stages} stages, but the model has only {len(found)} blocks. Name others in blocks."
        )
    first, last = _ends(model)
    if points:
        firsts = _positions(points, list(found))
    else:
        sizes = [sum(each.numel() for each in block.parameters()) for block in found.values()]
        sizes[-1] += sum(each.numel() for each in last.parameters()) if last else 0
        firsts = first_blocks(sizes, stages)
    assigned = {path: bisect_right(firsts, at) for at, path in enumerate(found)}
    inside, counts = {each for block in found.values() for each in block.modules()}, blocks.uses(model)
    for path, module in modules.items():
        is_free = module in (first, last) and module not in inside and inside.isdisjoint(module.modules())
        if is_free and all(counts[id(each)] == 1 for each in module.parameters()):
            assigned[path] = 0 if module is first else stages - 1
    return assigned


def require_points(split_points: Sequence[str], models: Sequence[nn.Module]) -> None:
    paths = [dict(model.named_modules()).keys() for model in models]
    for point in () if any(each >= set(split_points) for each in paths) else split_points:
        if point not in paths[0]:
            raise PacelineError(f"split_points names {point!r}, which is no module's path.{suggest(point, paths[0])}")


def keep_own(model: nn.Module, process_of: Mapping[str, int], rank: int, device: torch.device) -> None:
    """A weight that is also used outside one process's blocks stays on all."""
    uses: dict[int, Counter[int]] = defaultdict(Counter)
    for path, process in process_of.items():
        uses[process] += blocks.uses(model.get_submodule(path))
    everywhere = blocks.uses(model)
    for name, parameter in model.named_parameters():
        owner = next((process for process in uses if uses[process][id(parameter)] == everywhere[id(parameter)]), None)
        if owner is not None:
            elsewhere.mark_as_staged(parameter)
            guards.forbid_torch_clipping(parameter)
        if owner not in (None, rank):
            empty.take_values(parameter, elsewhere.Elsewhere(elsewhere.outline(parameter), device, name))


def by_stage(model: nn.Module, found: Mapping[str, nn.Module], stages: Mapping[str, int]) -> list[dict[str, nn.Module]]:
    """The blocks, in runs that follow one another on one process. Without a pipeline they are all one."""
    stage_of = {each: stage for path, stage in stages.items() for each in model.get_submodule(path).modules()}
    return [dict(run) for _, run in groupby(found.items(), lambda item: stage_of.get(item[1]))]


def _ends(model: Any) -> tuple[nn.Module | None, nn.Module | None]:
    """A language model's embedding and output layer: the only weights outside the blocks whose turn is known."""
    if not hasattr(model, "get_output_embeddings") or model.get_output_embeddings() is None:
        return None, None
    return None if model.config.is_encoder_decoder else model.get_input_embeddings(), model.get_output_embeddings()


def _siblings(modules: Mapping[str, nn.Module], points: Sequence[str]) -> dict[str, nn.Module]:
    """Where a split point is no repeated block, the modules beside it are the blocks."""
    parents = {point.rpartition(".")[0] for point in points}
    beside = {part for path in parents for child in modules[path].children() for part in blocks.callable_parts(child)}
    chosen = {path for path, each in modules.items() if each in beside and any(True for _ in each.parameters())}
    outermost = (path for path in chosen | set(points) if not any(point.startswith(f"{path}.") for point in points))
    return blocks.find_blocks(modules[""], list(outermost))


def _positions(points: Sequence[str], paths: list[str]) -> list[int]:
    for point in points:
        if point not in paths[1:]:
            raise PacelineError(f"split_points names {point!r}, but a later stage can begin only with {paths[1:]}.")
    positions = list(map(paths.index, points))
    if positions != sorted(set(positions)):
        raise PacelineError(f"split_points is {list(points)}, but must name blocks once each, in the model's order.")
    return positions
