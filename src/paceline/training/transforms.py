"""What `prepare` does to the structure of a model, in order. A step that is off is skipped."""

from collections.abc import Mapping
from functools import partial
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn

from paceline.config import internals
from paceline.config.errors import PacelineError
from paceline.config.settings import Config
from paceline.parallel import blocks, compiling, context, empty, guards, precut, recomputing, sharding, tensor
from paceline.parallel.gradients import Gradients
from paceline.parallel.listening import has_foreign_hook
from paceline.parallel.mending import mend_dtensor
from paceline.parallel.pipeline import stages
from paceline.parallel.pipeline.running import Pipeline
from paceline.precision import float8
from paceline.runtime.layout import Layout
from paceline.tensors import sharded
from paceline.tensors.elsewhere import is_staged
from paceline.tensors.replacing import Replaced


class Transforms:
    def __init__(
        self,
        layout: Layout,
        config: Config,
        plan: Mapping[str, Any] | None,
        gradients: Gradients,
        pipeline: Pipeline | None,
    ) -> None:
        self._layout, self._config, self._plan, self._gradients = layout, config, plan, gradients
        self._degrees, self._pipeline = layout.degrees, pipeline
        self._whole: WeakSet[nn.Module] = WeakSet()
        if plan is not None and not (isinstance(plan, Mapping) and all(isinstance(key, str) for key in plan)):
            raise PacelineError(f"tensor_plan is {plan!r}, but must map the paths of modules to styles.")
        if self._degrees.cuts_weights:
            mend_dtensor()
        if config.compile:
            compiling.check_backend(str(config.compile))
        if config.mixed_precision == "fp8":
            float8.require_torchao()
        for one, other, clashes in (
            ("fp8", "tensor", config.mixed_precision == "fp8" and self._degrees.tensor > 1),
            ("compile", "context", config.compile and self._degrees.context > 1),
        ):
            if clashes:
                raise PacelineError(f"{one} cannot be combined with {other} parallelism.")

    @property
    def shards(self) -> bool:
        """FSDP also sums the gradients of tensor-parallel weights over the copies of the model."""
        return self._layout.summing.size > 1 and self._degrees.cuts_weights

    def keep_whole(self, model: nn.Module) -> None:
        degrees = self._degrees
        if degrees.tensor * degrees.context * degrees.pipeline > 1 or self._config.zero_stage:
            raise PacelineError("shard=False cannot be combined with tensor, context, pipeline or DeepSpeed.")
        self._whole.update(model.modules())

    def check_first(self, models: list[nn.Module]) -> None:
        """A name may be meant for only one of several models, but must be for one of the first."""
        blocks.require_found(self._config.blocks, models)
        needs_blocks = {
            "activation_checkpointing": self._config.activation_checkpointing,
            "context": self._degrees.context > 1,
        }
        for name in filter(needs_blocks.get, needs_blocks):
            if not any(map(self._blocks, models)):
                raise PacelineError(f"{name} finds no repeated blocks in the model. Name some in blocks.")
        if self._degrees.tensor > 1:
            tensor.require_used(self._plan, models)
        if self._pipeline:
            stages.require_points(self._config.split_points, models)
            if not any(self._stages(part) for model in models for part in blocks.callable_parts(model)):
                raise PacelineError(
                    "pipeline finds no repeated blocks in the model. Name some in blocks or split_points."
                )

    def check(self, model: nn.Module) -> None:
        empty.require_loadable(model)
        if name := next((name for name, each in model.named_parameters() if sharded.is_sharded(each)), None):
            raise PacelineError(f"{name} is sharded already. Pass prepare a whole model, once, and let it shard that.")
        for name, parameter in model.named_parameters() if self._degrees.splits_model else ():
            if isinstance(parameter, Replaced) or is_staged(parameter):
                raise PacelineError(f"{name} is also in a model that is split already. Put both in one module.")
            has_hooks = internals.tensor_hook_count(parameter) or has_foreign_hook(parameter)
            if type(parameter) is not nn.Parameter or has_hooks:
                raise PacelineError(f"{name} has a hook or a class of its own, which its shard would not have.")
        if self._degrees.splits_model and hasattr(model, "_orig_mod"):
            raise PacelineError("A compiled model cannot be split. Pass prepare the model itself.")
        if self._degrees.tensor > 1:
            tensor.plan_for(model, self._plan, self._degrees.tensor)
        for part in blocks.callable_parts(model):
            self._stages(part)
        if self._degrees.context > 1 and len(sharding.untied(model, found := self._blocks(model))) < len(found):
            raise PacelineError("For context parallelism, no block may share a weight with anything outside it.")

    def apply(self, model: nn.Module) -> None:
        layout, config, found = self._layout, self._config, self._blocks(model)
        plan = tensor.plan_for(model, self._plan, self._degrees.tensor) if self._degrees.tensor > 1 else {}
        if config.mixed_precision == "fp8":
            float8.convert(model, layout.device)
        parts = {part: self._stages(part) for part in blocks.callable_parts(model)}
        has_plan, absent = bool(plan), {each for part in parts for each in self._drop_others(part, parts[part])}
        plan = {path: style for path, style in plan.items() if model.get_submodule(path) not in absent}
        found = {path: block for path, block in found.items() if block not in absent}
        if plan:
            tensor.split(model, plan, layout)
        for part, placed in parts.items():
            inside = set(part.modules())
            self._wrap(part, {name: block for name, block in found.items() if block in inside}, placed, has_plan)
        if empty.allocate(model, self._device_of) or self._degrees.splits_model:
            move(model, layout.device)
        self._hook_gradients(model, found, plan)

    def _stages(self, model: nn.Module) -> dict[str, int]:
        config, pipeline = self._config, self._pipeline
        return stages.assign(model, config.blocks, config.split_points, pipeline.stages) if pipeline else {}

    def _drop_others(self, model: nn.Module, placed: dict[str, int]) -> list[nn.Module]:
        """Returns the modules that other stages run."""
        if not placed:
            return []
        team = self._layout.pipeline
        process_of = {path: stage % team.size for path, stage in placed.items()}
        with empty.refilling(model):
            stages.keep_own(model, process_of, team.rank, self._layout.device)
        others = (model.get_submodule(path) for path, process in process_of.items() if process != team.rank)
        return [each for module in others for each in module.modules()]

    def _wrap(self, model: nn.Module, found: dict[str, nn.Module], placed: dict[str, int], has_plan: bool) -> None:
        """From the innermost layer around a block's forward to the outermost."""
        layout, config, pipeline = self._layout, self._config, self._pipeline if placed else None
        if config.compile:
            compiling.compile_blocks(model, found, config, may_be_whole=not pipeline)
        if pipeline:
            pipeline.calls.catch_inside(model)
        runs = stages.by_stage(model, found, placed) if layout.context.size > 1 else []
        if runs and not config.conventions.cuts_sequences:
            precut.attend_across(model, found, layout.context)
            runs = []
        sequences = [context.Sequences(run, layout, is_mixed=config.mixed_precision != "no") for run in runs]
        for block in found.values() if config.activation_checkpointing else ():
            recomputing.Recomputed(block)
        shards = self.shards and model not in self._whole
        if shards:
            units = sharding.shard(model, found, layout, config, self._gradients.listener)
            self._gradients.checks[model] += (unit.check_summed for unit in units)
        for each in sequences:
            each.attach(model)
        if shards or has_plan:
            model.register_forward_hook(guards.forbid_second_derivatives)
        if sequences or has_plan:
            peers = layout.peers if config.conventions.cuts_sequences else layout.tensor
            model.register_forward_pre_hook(tensor.SameInputs(peers), prepend=True, with_kwargs=True)
        if pipeline:
            pipeline.calls.attach(model, placed)
            pipeline.watch.add_blocks(model, placed)

    def _blocks(self, model: nn.Module) -> dict[str, nn.Module]:
        config = self._config
        is_needed = self.shards or config.activation_checkpointing or config.compile
        found = blocks.find_blocks(model, config.blocks) if is_needed else {}
        return context.stack_of(found) if self._degrees.context > 1 else found

    def _hook_gradients(self, model: nn.Module, found: dict[str, nn.Module], plan: dict[str, Any]) -> None:
        tensor.complete_gradients(model, plan, self._layout.tensor, self.shards)
        for name, parameter in model.named_parameters() if self.shards else ():
            if sharded.is_sharded(parameter):
                guards.forbid_direct_use(name, parameter)
                self._gradients.checks[model].append(partial(guards.check_no_other_hook, name, parameter))
        for block in found.values() if self._degrees.context > 1 and self._config.conventions.cuts_sequences else ():
            for parameter in (each for each in block.parameters() if not sharded.is_sharded(each)):
                tensor.sum_gradient(parameter, self._layout.context)

    def _device_of(self, value: Tensor) -> torch.device:
        is_offloaded = self._config.cpu_offload and self.shards and sharded.is_sharded(value)
        return torch.device("cpu") if is_offloaded else self._layout.device


def move(model: nn.Module, device: torch.device) -> None:
    tensors = [*(parameters := list(model.parameters())), *model.buffers()]
    maps = [each.hf_device_map for each in model.modules() if "hf_device_map" in vars(each)]
    if any(set(each.values()) != {"cpu"} for each in maps):  # type: ignore[operator]
        return  # it has been dispatched
    if not any(map(sharded.is_split, tensors)):
        if any(each.device != device for each in (parameters if device.type == "cpu" else tensors)):
            model.to(device)
        return
    for each in tensors:  # `model.to` would also move the shards that are offloaded
        if not sharded.is_split(each):
            each.data = each.data.to(device)
