"""What `prepare` does to each kind of object, and in which order."""

import gc
import weakref
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset

from paceline.config.errors import PacelineError, require_same
from paceline.config.settings import Config
from paceline.data.loader import LoaderOptions, PreparedLoader
from paceline.parallel.batchnorm import use_global_statistics
from paceline.parallel.blocks import callable_parts
from paceline.parallel.buffers import Buffers
from paceline.precision.autocast import Precision
from paceline.runtime.team import Team
from paceline.training.engine import Engine
from paceline.training.forward import ForwardContext, PreparedForward
from paceline.training.optimizer import Stepper, stepper_of
from paceline.training.scheduler import PreparedScheduler
from paceline.training.shards import mark_absent_state, rebind
from paceline.training.transforms import Transforms, move
from paceline.tuning import dropout, fused, matmul

_ORDER = ("model", "optimizer", "scheduler", "loader")


class Preparer:
    def __init__(self, engine: Engine, config: Config, tensor_plan: Mapping[str, Any] | None) -> None:
        self.models: list[nn.Module] = []
        self.schedulers: list[Any] = []
        self.missed: list[str] = []
        """Kinds of state that the last `load_state` had nothing to load into."""
        self._engine, self._world = engine, engine.world
        self._device, self._config = engine.layout.device, config
        self._transforms = Transforms(engine.layout, config, tensor_plan, engine.gradients, engine.pipeline)
        self.precision = Precision(config.mixed_precision, self._device, self._transforms.shards)
        self._context = ForwardContext(engine.loops)

    def prepare(self, objects: Sequence[Any]) -> list[Any]:
        kinds = self._world.exchange_result("prepare", lambda: self._kinds(objects))
        require_same("what to prepare", kinds, "Pass the same objects in the same order on every process.")
        prepared = list(objects)
        for kind in _ORDER:
            for position in (position for position, each in enumerate(kinds[0]) if each == kind):
                prepared[position] = getattr(self, kind)(objects[position])
        return prepared

    def keep_whole(self, model: nn.Module) -> None:
        def mark() -> None:
            if not self._is_new(model):
                raise PacelineError("shard=False must come when the model is first prepared.")
            self._transforms.keep_whole(model)

        self._world.exchange_result("prepare_model(shard=False)", mark)

    def model(self, model: nn.Module, moves: bool = True, watches_buffers: bool = True) -> nn.Module:
        engine, world = self._engine, self._world
        # A model that is to be split may not fit on the device, and an empty one cannot be moved.
        if moves and not engine.layout.degrees.splits_model and not any(each.is_meta for each in model.parameters()):
            move(model, self._device)
        engine.gradients.align(engine.gradients.unknown(model.parameters()))
        if self._is_new(model):
            world.exchange_result("prepare", partial(self._transforms.check, model))  # an earlier one may share weights
            if engine.layout.degrees.splits_model and engine.gradients.numbers(model.parameters()):
                raise PacelineError(
                    "The model's optimizer was prepared before it, or a part of it was. Prepare the whole model first."
                )
            self._transforms.apply(model)
        engine.gradients.add(engine.gradients.unknown(model.parameters()))
        if engine.team is not world:
            Buffers(world).add(model)  # all start from the main process's
        if engine.pipeline:
            engine.pipeline.watch.add_model(model)
        if watches_buffers and (engine.team.size > 1 or engine.zero):
            engine.buffers.add(model)
            if self._config.conventions.has_global_statistics:
                use_global_statistics(model, engine.team, engine.buffers, self._context)
        self.forward(model, world)
        if model not in self.models:
            self.models.append(model)
        return model

    def forward(self, model: nn.Module, team: Team) -> None:
        """All that a model needs if it is only run. Those in `team` choose one matrix library."""
        config = self._config
        tunes = config.tune and self._device.type == "cpu" and not config.compile  # each patch would be compiled anew
        if all(team.exchange("prepare", tunes and matmul.onednn_is_faster())):
            matmul.use_onednn(model)
        streams = self._world.streams if config.conventions.shares_randomness else None
        if tunes and streams:  # without streams of its own, a script may count on torch's very draws
            dropout.use_quick_masks(model)
        for part in callable_parts(model):
            PreparedForward(part, self._context, self.precision, streams)

    def abandon_step(self) -> None:
        self._engine.abandon_step()

    def release(self, team: Team) -> None:
        """Let go of whatever the script no longer has, on any process of `team`. The rest goes on as it was."""
        engine = self._engine
        held: list[list[Any]] = [self.models, engine.optimizers, self.schedulers, engine.gradients.parameters]
        engine.gradients.leave_checks_with(self.models)
        references = [list(map(weakref.ref, each)) for each in held]
        for each in held:
            each.clear()
        engine.forget_optimizers()
        gc.collect()
        own = {(kind, at) for kind, weak in enumerate(references) for at, each in enumerate(weak) if each() is None}
        gone = own.union(*team.exchange("letting go of a model", own))
        *others, parameters = (
            [None if (kind, at) in gone else each() for at, each in enumerate(weak)]
            for kind, weak in enumerate(references)
        )
        for each, kept in zip(held, others, strict=False):
            each += (alive for alive in kept if alive is not None)
        engine.gradients.restore(parameters, self.models)
        if engine.zero:
            engine.zero.is_released = True

    def optimizer(self, optimizer: Optimizer) -> Optimizer:
        rebind(optimizer)
        if optimizer.state and self._device.type != "cpu":
            optimizer.load_state_dict(optimizer.state_dict())  # moves the state to its parameters
        if (zero := self._engine.zero) and optimizer not in self._engine.optimizers:
            zero.start(optimizer, self.models)
            self.schedulers += filter(None, [zero.scheduler])
        Stepper(optimizer, self._engine, self._config.tune)
        if optimizer not in self._engine.optimizers:
            self.require_not_missed("optimizers")
            optimizer.register_state_dict_post_hook(mark_absent_state)
            optimizer.register_state_dict_post_hook(fused.count_on_host)
            self._engine.optimizers.append(optimizer)
            self._engine.loops.has_optimizer = True
        self._engine.adopt_optimizer_parameters()
        return optimizer

    def scheduler(self, scheduler: Any) -> PreparedScheduler:
        scheduler = scheduler.scheduler if isinstance(scheduler, PreparedScheduler) else scheduler
        if stepper_of(scheduler.optimizer) is None:
            self.optimizer(scheduler.optimizer)
        if self._engine.zero and self._engine.zero.scheduler:
            raise PacelineError("Both the script and DeepSpeed's JSON have a scheduler. Remove one.")
        if not any(scheduler is each for each in self.schedulers):
            self.require_not_missed("schedulers")
            self.schedulers.append(scheduler)
        return PreparedScheduler(scheduler, self._engine)

    def loader(self, loader: DataLoader[Any], options: LoaderOptions | None = None) -> PreparedLoader:
        if options is None and isinstance(loader, PreparedLoader) and loader in self._engine.roster:
            return loader
        config, engine = self._config, self._engine
        options = options or LoaderOptions(None, config.split_batches, config.dispatch_batches, False, self._device)
        original = loader.original if isinstance(loader, PreparedLoader) else loader
        prepared = PreparedLoader(original, options, engine.team, engine.loops, lambda: engine.window.steps > 1)
        engine.roster.add(prepared)
        return prepared

    def check_first(self, models: list[nn.Module]) -> None:
        if models and not self.models:
            self._transforms.check_first(models)

    def require_not_missed(self, kind: str) -> None:
        if kind in self.missed:
            raise PacelineError(
                f"load_state came too early: the checkpoint has state for {kind}, but the run had none yet. Prepare "
                f"and register everything first, or pass skip=[{kind!r}] to load_state to start these afresh."
            )

    def _is_new(self, model: nn.Module) -> bool:
        """A part of a prepared model has been transformed with it."""
        return not any(model is each for known in self.models for each in known.modules())

    def _kinds(self, objects: Sequence[Any]) -> list[str]:
        self.check_first([each for each in objects if isinstance(each, nn.Module)])
        return list(map(self._kind, objects))

    def _kind(self, value: Any) -> str:
        if isinstance(value, nn.Module):
            self.check_model(value)
            return "model"
        if isinstance(value, Optimizer):
            return "optimizer"
        if isinstance(value, DataLoader):
            return "loader"
        if isinstance(getattr(value, "optimizer", None), Optimizer) and hasattr(value, "step"):
            return "scheduler"
        # Passing these through would leave every process with all the data, or with a model of its own.
        if isinstance(value, Dataset | Iterator | list | tuple | Mapping | Tensor | type):
            raise PacelineError(
                f"prepare got a {type(value).__name__}. It takes models, optimizers, schedulers and DataLoaders, "
                "each as an argument of its own. Wrap data in a DataLoader first."
            )
        return "other"

    def check_model(self, model: nn.Module) -> None:
        for name, parameter in model.named_parameters():
            if nn.parameter.is_lazy(parameter):
                raise PacelineError(f"{name} has no shape yet. Run one batch through the model before prepare.")
            if self._engine.scaler is not None and parameter.requires_grad and parameter.dtype == torch.float16:
                raise PacelineError(
                    f"{name} is fp16, but mixed_precision='fp16' trains fp32 weights. Call model.float()."
                )
