"""A step on DeepSpeed's engine, held to the one-process result or else refused."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from paceline.config.deepspeed import BATCH_KEYS
from paceline.config.errors import PacelineError, require_same
from paceline.config.settings import Config
from paceline.parallel import guards
from paceline.runtime.layout import Layout
from paceline.runtime.team import Team
from paceline.tensors.optimizers import parameters_of
from paceline.tensors.patch import intercept_calls
from paceline.zero import private, starting
from paceline.zero.holding import Holder

_USE_SHARD = "Parallelism(shard='all') has no such limit."


class Zero:
    """Idle until it is given an optimizer. Models that have none stay as they are."""

    def __init__(self, layout: Layout, config: Config, content: Mapping[str, Any]) -> None:
        starting.check_settings(config, layout)
        self._layout, self._world, self._config, self._content = layout, layout.world, config, content
        self.holder: Holder | None = None
        self.scheduler: Any = None
        self.has_gradients = self.is_released = False
        self._engine: Any = None
        self._is_unclaimed = self._is_checked = False
        self._used: set[int] = set()
        self._stepped_with: list[dict[str, Any]] | None = None
        """The optimizer's settings in a step that clipping has taken ahead of the script."""

    def configure(self, config: Config, content: Mapping[str, Any]) -> None:
        """Before it starts."""
        self._config, self._content = config, content

    def start(self, optimizer: Optimizer, models: Sequence[nn.Module]) -> None:
        if self.holder is not None and not self.is_released:
            raise PacelineError(f"DeepSpeed trains with one optimizer. {_USE_SHARD}")
        wanted = set(parameters_of(optimizer))
        model = next((each for each in models if wanted <= set(each.parameters())), None)
        starting.check_optimizer(optimizer, model, self._content.get("optimizer", {}))
        assert model is not None
        self._optimizer, self._groups = optimizer, [each for each in optimizer.param_groups if _trained([each])]
        self._trained, self._twin = _trained(optimizer.param_groups), starting.twin_of(optimizer, self._config.tune)
        holder = Holder(model, optimizer, self._world)
        self._engine = starting.start_engine(model, self._twin, self._content, self._config, self._layout)
        holder.attach(self._engine)
        self.holder, self.is_released = holder, False
        if "scheduler" in self._content:
            self.scheduler = starting.scheduler_for(optimizer, self._content["scheduler"])
        for each in (optimizer, *model.modules()):
            vars(each)["zero_grad"] = self._zero_grad
        for parameter in model.parameters():
            guards.forbid_torch_clipping(parameter)
        if self._config.zero_stage == 3:
            _Lockstep(model, self._world)

    def check_batch(self, find_sizes: Callable[[], list[int]], window: int) -> None:
        """Once, with the global batches of the loaders."""
        sizes, self._is_checked = [] if self._is_checked else find_sizes(), True
        factors = {"train_batch_size": window, "train_micro_batch_size_per_gpu": 1 / self._world.size}
        for key in BATCH_KEYS:
            given, found = self._content.get(key, "auto"), [round(size * factors[key], 6) for size in sizes]
            if given != "auto" and found and given not in found:
                raise PacelineError(
                    f"DeepSpeed's JSON has {key} {given}, but the loader makes it {found[0]:g}: its batch of "
                    f'{sizes[0]} is that of all processes. Write "auto", or change the loader.'
                )

    def backward(self, differentiate: Callable[[float], list[int]], parameters: Sequence[Tensor]) -> None:
        """`differentiate` takes a factor for the loss, and returns the `parameters` that it reached, in order."""
        if self.holder is None:
            raise PacelineError("DeepSpeed has nothing to train. Pass prepare the model and its optimizer.")
        self._require_stepped()
        if _trained(self._optimizer.param_groups) != self._trained:
            raise PacelineError(f"DeepSpeed cannot freeze, unfreeze or add parameters after prepare. {_USE_SHARD}")
        with private.deepspeed_backward(self._engine):
            reached = differentiate(self._engine.optimizer.loss_scale)
        advice = f"DeepSpeed would add up the gradients of different ones. {_USE_SHARD}"
        require_same("which parameters were used", self._world.exchange("backward", hash(tuple(reached))), advice)
        self._used.update(id(parameters[number]) for number in reached)
        self.has_gradients = self._is_unclaimed = True

    def clip(self, parameters: Sequence[Tensor], limit: float, norm_type: float, factor: float) -> Tensor:
        """DeepSpeed knows the norm only as it steps, so the step is taken now."""
        if norm_type != 2 or not limit or {id(each) for each in parameters if each.requires_grad} != set(self._trained):
            raise PacelineError(f"DeepSpeed clips only all of the optimizer's parameters, by the 2-norm. {_USE_SHARD}")
        self._require_stepped()
        self._stepped_with = _settings(self._groups)
        self._update(min(limit, self._config.gradient_clipping or limit), factor)
        return torch.as_tensor(self._engine.get_global_grad_norm()).detach().float().reshape(())

    def step(self, factor: float) -> bool:
        """Returns whether the weights have changed. `factor` is what the gradients still need."""
        before, self._stepped_with = self._stepped_with, None
        if before is None and not self.has_gradients:
            return True
        if before is None:
            self._update(self._config.gradient_clipping, factor)
        elif before != _settings(self._groups):
            raise PacelineError("With DeepSpeed, set the learning rate before clip_grad_norm_, which takes the step.")
        if (was_applied := bool(self._engine.was_step_applied())) and self.scheduler:
            self.scheduler.step()
        return was_applied

    def put_off_step(self) -> None:
        self._is_unclaimed = False

    def require_idle(self, call: str) -> None:
        if self.has_gradients or self._stepped_with:
            raise PacelineError(
                f"With DeepSpeed, {call} must come after the optimizer has stepped: where sync_gradients is true."
            )

    def _update(self, limit: float, factor: float) -> None:
        assert self.holder is not None
        for name, parameter in self.holder.model.named_parameters():
            if id(parameter) in self._trained and id(parameter) not in self._used:
                raise PacelineError(
                    f"{name} has no gradient. PyTorch would skip it, but DeepSpeed would step it with zeros. Freeze "
                    f"it before prepare. {_USE_SHARD}"
                )
        self.holder.require_untouched()
        for group, settings in zip(self._twin.param_groups, _settings(self._groups), strict=True):
            group.update(settings)
        with private.deepspeed_stepping(self._engine, limit, factor):
            self._engine.step()
        self.holder.note_step()
        self._used.clear()
        self.has_gradients = self._is_unclaimed = False

    def _require_stepped(self) -> None:
        if self._stepped_with is not None and self._engine.was_step_applied():
            raise PacelineError(
                "With DeepSpeed, clip_grad_norm_ takes the step, so optimizer.step() must follow it and cannot be "
                f"skipped. {_USE_SHARD}"
            )
        self._stepped_with = None

    def _zero_grad(self, set_to_none: bool = True) -> None:
        self._require_stepped()
        if self._is_unclaimed and not self._config.conventions.averages:  # Accelerate's scripts expect no effect
            raise PacelineError(f"DeepSpeed cannot drop gradients that have not been stepped on. {_USE_SHARD}")


class _Lockstep:
    """DeepSpeed's gathers are nameless, so processes in different modules of one size would mix their weights."""

    def __init__(self, model: nn.Module, team: Team) -> None:
        self._team = team
        self._called: list[int] = []
        for number, module in enumerate(model.modules()):
            if next(module.parameters(recurse=False), None) is not None:
                module.register_forward_pre_hook(partial(self._note, number))
        intercept_calls(model, self._call)

    def _note(self, number: int, *_: object) -> None:
        self._called.append(number)

    def _call(self, _: nn.Module, call: Any, args: Any, kwargs: Any) -> Any:
        name, has_gradients = "the forward of a model at ZeRO stage 3", torch.is_grad_enabled()
        self._team.exchange(name, None)
        # What is gathered in inference mode may be kept for the next step, which could not use it.
        with torch.inference_mode(False), torch.set_grad_enabled(has_gradients):
            output = call(*args, **kwargs)
        called, self._called = hash(tuple(self._called)), []
        advice = f"At stage 3 all must run the same ones. {_USE_SHARD}"
        require_same("which modules ran", self._team.exchange(name, called), advice)
        return output


def _trained(groups: Sequence[dict[str, Any]]) -> dict[int, None]:
    return {id(each): None for group in groups for each in group["params"] if each.requires_grad}


def _settings(groups: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    return [{key: value for key, value in group.items() if key != "params"} for group in groups]
