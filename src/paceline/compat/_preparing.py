"""The Accelerator's `prepare` and its kin."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader

from paceline.compat._lacking import refuse
from paceline.compat._wrappers import OnDeepSpeed, Replica, Wrapper
from paceline.compat.data_loader import prepare_data_loader
from paceline.compat.optimizer import AcceleratedOptimizer
from paceline.compat.scheduler import AcceleratedScheduler
from paceline.compat.state import AcceleratorState, Roles
from paceline.compat.utils.dataclasses import DataLoaderConfiguration
from paceline.compat.utils.deepspeed import (
    DeepSpeedOptimizerWrapper,
    DeepSpeedSchedulerWrapper,
    DummyOptim,
    DummyScheduler,
)
from paceline.compat.utils.memory import release_memory
from paceline.config.deepspeed import adopt
from paceline.config.errors import InvalidValueError
from paceline.config.settings import Config
from paceline.data.turns.loader import LoaderInTurn
from paceline.parallel.sharding import keep_whole
from paceline.runtime.team import Alone
from paceline.state.named.members import Members
from paceline.tensors import sharded
from paceline.training.prepare import Preparer
from paceline.training.transforms import move
from paceline.training.unweighted import UnweightedEngine

T = TypeVar("T")


class Preparing(Roles):
    state: AcceleratorState
    device: torch.device
    dataloader_config: DataLoaderConfiguration
    device_placement: bool
    step_scheduler_with_optimizer: bool
    rng_types: list[Any]
    scaler: Any
    ddp_handler: Any
    deepspeed_plugin: Any
    gradient_accumulation_steps: int
    _config: Config
    _before_deepspeed: Config
    _engine: UnweightedEngine
    _preparer: Preparer
    _fsdp_plugin: Any

    def _forget_prepared(self) -> None:
        self._models: list[nn.Module] = []
        self._optimizers: list[AcceleratedOptimizer] = []
        self._schedulers: list[AcceleratedScheduler] = []
        self._dataloaders: list[Any] = []

    def prepare(self, *args: Any, device_placement: list[bool | None] | None = None) -> Any:
        """Set up models, optimizers, schedulers and loaders. Anything else comes back as it is."""
        placements = [None] * len(args) if device_placement is None else device_placement
        if len(placements) != len(args):
            raise InvalidValueError(f"device_placement needs {len(args)} entries, one for each object.")
        objects = self._for_deepspeed(list(args)) if self.deepspeed_plugin else list(args)
        if self._engine.layout.degrees.splits_model:
            self._preparer.check_first([each for each in objects if isinstance(each, nn.Module)])
        steps: dict[Any, Callable[[Any, Any], Any]] = {
            DataLoader: self.prepare_data_loader,
            nn.Module: self.prepare_model,
            Optimizer: self.prepare_optimizer,
            LRScheduler: lambda scheduler, _: self.prepare_scheduler(scheduler),
            DummyScheduler: lambda scheduler, _: self._schedule_on_deepspeed(scheduler),
        }
        prepared = list(objects)
        for kind, step in steps.items():
            for at in (at for at, each in enumerate(objects) if isinstance(each, kind)):
                prepared[at] = step(objects[at], placements[at])
        return prepared[0] if len(prepared) == 1 else tuple(prepared)

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> nn.Module:
        """A model that is only run, or is frozen, gets its device and precision, and involves no other process."""
        engine, preparer = self._engine, self._preparer
        moves = self.device_placement if device_placement is None else device_placement
        inner = model.module if isinstance(model, Wrapper) else model
        is_new, splits = inner not in preparer.models, engine.layout.degrees.splits_model
        is_trained = any(each.requires_grad for each in inner.parameters())
        is_split_by_script = is_new and engine.team.size == 1 and any(map(sharded.is_sharded, inner.parameters()))
        is_synced_by_script = isinstance(inner, nn.parallel.DistributedDataParallel)
        if evaluation_mode or is_split_by_script or is_synced_by_script or not (is_trained or splits):
            if moves and not any(each.is_meta for each in inner.parameters()):
                move(inner, self.device)
            preparer.forward(inner, Alone(self._world))
        elif is_new or not splits:
            self._adapt(inner)
            preparer.model(inner, moves, self.ddp_handler is None or self.ddp_handler.broadcast_buffers)
            engine.guard_zero_grad(inner)
        if inner in preparer.models and not (evaluation_mode or splits or isinstance(model, Wrapper)):
            if engine.zero:
                model = OnDeepSpeed(inner, Members(engine, preparer), self.deepspeed_plugin.deepspeed_config)
            elif self.num_processes > 1:
                model = Replica(inner, engine)
        self._models = [
            model if inner is (each.module if isinstance(each, Wrapper) else each) else each for each in self._models
        ]
        return _registered(self._models, model)

    def prepare_data_loader(
        self,
        data_loader: DataLoader[Any],
        device_placement: bool | None = None,
        slice_fn_for_dispatch: Callable[..., Any] | None = None,
    ) -> DataLoader[Any]:
        if not isinstance(data_loader, LoaderInTurn):
            data_loader = prepare_data_loader(
                data_loader,
                self.device,
                put_on_device=self.device_placement if device_placement is None else device_placement,
                rng_types=list(self.rng_types),
                slice_fn_for_dispatch=slice_fn_for_dispatch,
                **vars(self.dataloader_config),
            )
        return _registered(self._dataloaders, data_loader)

    def prepare_optimizer(self, optimizer: Optimizer, device_placement: bool | None = None) -> AcceleratedOptimizer:
        if hasattr(optimizer, "fused_backward"):
            refuse(type(optimizer).__name__, "LOMO's fused backward")
        inner = optimizer.optimizer if isinstance(optimizer, AcceleratedOptimizer) else optimizer
        if zero := self._engine.zero:  # the script may have filled in "auto" values since the Accelerator was made
            zero.configure(*adopt(self._before_deepspeed, self.deepspeed_plugin.content()))
        if inner not in self._engine.optimizers:
            self._preparer.optimizer(inner)
        known = next((each for each in self._optimizers if each.optimizer is inner), optimizer)
        kind = DeepSpeedOptimizerWrapper if zero else AcceleratedOptimizer
        wrapper = known if isinstance(known, AcceleratedOptimizer) else kind(inner)
        wrapper.scaler = self.scaler
        return _registered(self._optimizers, wrapper)

    def prepare_scheduler(self, scheduler: Any) -> AcceleratedScheduler:
        scheduler = next((each for each in self._schedulers if each.scheduler is scheduler), scheduler)
        if not isinstance(scheduler, AcceleratedScheduler):
            if self._engine.zero and self._engine.zero.scheduler:
                raise InvalidValueError("DeepSpeed's JSON has a scheduler, so prepare takes a DummyScheduler.")
            options = self.step_scheduler_with_optimizer, self.dataloader_config.split_batches
            scheduler = AcceleratedScheduler(scheduler, self._optimizers, *options)
        return _registered(self._schedulers, scheduler)

    def free_memory(self, *objects: Any) -> list[None]:
        """Forget what has been prepared. Whatever the script still holds goes on working."""
        self._forget_prepared()
        count, objects = len(objects), ()
        self._preparer.release(Alone(self._world))
        return release_memory(*[None] * count)

    def clear(self, *objects: Any) -> list[None]:
        return self.free_memory(*objects)

    def _adapt(self, model: nn.Module) -> None:
        if getattr(model, "_ddp_params_and_buffers_to_ignore", None):
            refuse("_ddp_params_and_buffers_to_ignore", "torch's own reducer")
        if self._engine.layout.degrees.splits_model:
            if not self._fsdp_plugin:  # Trainer would not know how to save it
                raise InvalidValueError(
                    "For prepare to split the model, pass an FSDP plugin beside parallelism_config."
                )
            for parameter in self._fsdp_plugin.ignored_parameters(model):
                keep_whole(parameter)
            for parameter in model.parameters() if self._config.mixed_precision != "no" else ():
                if parameter.requires_grad and parameter.itemsize < 4:  # FSDP's mixed precision trains fp32 weights
                    parameter.data = parameter.data.float()
        self._preparer.check_model(model)

    def _for_deepspeed(self, objects: list[Any]) -> list[Any]:
        """Fill in the JSON, and put real optimizers in the place of dummies."""
        plugin = self.deepspeed_plugin
        sizes = [each.batch_size for each in objects if isinstance(each, DataLoader) and each.batch_size]
        dummies = [each for each in objects if isinstance(each, DummyOptim | DummyScheduler)]
        if any(isinstance(each, Optimizer | DummyOptim) for each in objects):
            plugin.complete(sizes, self.gradient_accumulation_steps, self.num_processes, dummies)
        return [each.build(plugin.deepspeed_config) if isinstance(each, DummyOptim) else each for each in objects]

    def _schedule_on_deepspeed(self, dummy: DummyScheduler) -> AcceleratedScheduler:
        zero = self._engine.zero
        if not zero or not self._optimizers or not (zero.scheduler or dummy.lr_scheduler_callable):
            raise InvalidValueError("A DummyScheduler needs a scheduler in DeepSpeed's JSON, or lr_scheduler_callable.")
        if not zero.scheduler and dummy.lr_scheduler_callable:
            zero.scheduler = dummy.lr_scheduler_callable(self._optimizers[-1].optimizer)
            self._preparer.schedulers.append(zero.scheduler)
        return _registered(self._schedulers, DeepSpeedSchedulerWrapper(zero.scheduler, self._optimizers))


def _registered(known: list[T], new: T) -> T:
    if not any(each is new for each in known):
        known.append(new)
    return new
