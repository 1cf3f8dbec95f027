"""What `prepare` returns for a model that Accelerate would wrap. The work is done inside `module`."""

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, Self

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from paceline.checkpoint.storage import LocalFolder
from paceline.compat._lacking import refuse
from paceline.config.errors import PacelineError
from paceline.precision.scaler import LossScaler
from paceline.state.named.members import Members
from paceline.state.weights import whole_state
from paceline.training.optimizer import stepper_of
from paceline.training.unweighted import UnweightedEngine


class Wrapper(nn.Module):
    """A copy or a pickle of it is no longer prepared."""

    module: nn.Module

    def __init__(self, module: nn.Module, engine: UnweightedEngine) -> None:
        nn.Module.__init__(self)
        self.module, self.training = module, module.training
        self._engine: UnweightedEngine | None = engine

    def __getattr__(self, name: str) -> Any:
        try:
            return nn.Module.__getattr__(self, name)
        except AttributeError:
            if name == "module" or name.startswith("_"):
                raise
            return getattr(self.module, name)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_engine": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        nn.Module.__setstate__(self, state)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._engine and torch.is_grad_enabled():
            self._engine.has_run_wrapper = True
        return self.module(*args, **kwargs)

    def train(self, mode: bool = True) -> Self:
        nn.Module.train(self, mode)
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.module.zero_grad(set_to_none)

    def no_sync(self) -> AbstractContextManager[None]:
        return self._engine.no_sync() if self._engine else nullcontext()


class Replica(Wrapper, DistributedDataParallel):  # type: ignore[misc]
    """Scripts look for that class to know when to use `.module`. Nothing of it runs."""

    def register_comm_hook(self, state: object, hook: Any) -> None:
        refuse("register_comm_hook", "torch's own reducer; use DistributedDataParallelKwargs(comm_hook=...)")

    def join(self, *args: Any, **kwargs: Any) -> Any:
        refuse("model.join", "torch's own reducer; use accelerator.join_uneven_inputs")


class OnDeepSpeed(Wrapper):
    """The methods of DeepSpeed's engine that Trainer calls. Its checkpoints are Paceline's own."""

    def __init__(self, module: nn.Module, run: Members, config: dict[str, Any]) -> None:
        super().__init__(module, run.engine)
        self._run, self.config = run, config

    def save_checkpoint(self, save_dir: Any, tag: str | None = None, exclude_frozen_parameters: bool = False) -> bool:
        tag = tag or f"global_step{self.global_steps}"
        self._run.own_format().save(Path(save_dir, tag), blocking=True)
        if self._run.engine.world.rank == 0:
            folder = LocalFolder(Path(save_dir))
            folder.write("latest.new", [tag.encode()])
            folder.replace("latest.new", "latest")
        return True

    def load_checkpoint(
        self,
        load_dir: Any,
        tag: str | None = None,
        load_module_strict: bool = True,
        load_optimizer_states: bool = True,
        load_lr_scheduler_states: bool = True,
    ) -> tuple[str | None, dict[str, Any]]:
        if not (tag or Path(load_dir, "latest").is_file()):
            raise PacelineError(f"{load_dir} has no file named latest, so load_checkpoint needs a tag.")
        tag = tag or Path(load_dir, "latest").read_text().strip()
        skip = ["optimizers"] * (not load_optimizer_states) + ["schedulers"] * (not load_lr_scheduler_states)
        location = self._run.own_format().load(Path(load_dir, tag), [*skip, "gradients", "loaders", "random"])
        if (steps := tag.removeprefix("global_step")).isdecimal():
            self._stepper.updates = int(steps)
        return location, {}

    @property
    def global_steps(self) -> int:
        return int(self._stepper.updates)

    @property
    def _stepper(self) -> Any:
        return stepper_of(self._run.engine.optimizers[-1])

    def _zero3_consolidated_16bit_state_dict(self, exclude_frozen_parameters: bool = False) -> dict[str, Any]:
        frozen = {name for name, each in self.module.named_parameters() if not each.requires_grad}
        state = whole_state(self._run.engine.layout, self.module, "get_state_dict", self._run.engine.world.rank == 0)
        return {name: each for name, each in state.items() if not (exclude_frozen_parameters and name in frozen)}


class Scaler:
    """What scripts ask of `GradScaler`. Gradients are unscaled as each `backward` ends."""

    def __init__(self, scaler: LossScaler) -> None:
        self._scaler = scaler

    def is_enabled(self) -> bool:
        return True

    def get_scale(self) -> float:
        return self._scaler.scale

    def unscale_(self, optimizer: Any) -> None:
        """They are unscaled already."""

    def scale(self, outputs: Any) -> Any:
        raise PacelineError("accelerator.backward(loss) scales the loss. Call that, and then optimizer.step().")

    def state_dict(self) -> dict[str, Any]:
        settings = {
            name: getattr(self._scaler, name) for name in ("growth_factor", "backoff_factor", "growth_interval")
        }
        return settings | {"scale": self._scaler.scale, "_growth_tracker": self._scaler.state_dict()["good_steps"]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._scaler.load_state_dict({"scale": state_dict["scale"], "good_steps": state_dict["_growth_tracker"]})
