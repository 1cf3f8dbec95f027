"""The Accelerator's checkpoints and weight files."""

import os
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle

from paceline.checkpoint import export
from paceline.checkpoint.series import Series
from paceline.checkpoint.storage import LocalFolder, failing_as
from paceline.compat._preparing import Preparing
from paceline.compat.utils.dataclasses import ProjectConfiguration
from paceline.compat.utils.modeling import convert_file_size_to_int
from paceline.compat.utils.other import extract_model_from_parallel, save
from paceline.config import kinds
from paceline.config.clock import clock
from paceline.config.errors import InvalidValueError
from paceline.runtime import stateful
from paceline.state import modules
from paceline.state.named import loading, saving
from paceline.state.named.members import Members
from paceline.state.weights import whole_state
from paceline.tracking.trackers import Trackers

Location = str | os.PathLike[str]


class Saving(Preparing):
    project_configuration: ProjectConfiguration
    _trackers: Trackers
    _notices: saving.Notices

    def _forget_registered(self) -> None:
        self._custom_objects: list[Any] = []
        self._save_model_state_pre_hook: dict[int, Callable[..., None]] = OrderedDict()
        self._load_model_state_pre_hook: dict[int, Callable[..., None]] = OrderedDict()
        self._damaged: set[str] = set()

    @property
    def project_dir(self) -> Any:
        return self.project_configuration.project_dir

    @property
    def logging_dir(self) -> Any:
        return self.project_configuration.logging_dir

    @property
    def save_iteration(self) -> int:
        return self.project_configuration.iteration

    def register_for_checkpointing(self, *objects: Any) -> None:
        for each in (each for each in objects if not stateful.has_state_dict(each)):
            raise InvalidValueError(
                f"A {type(each).__name__} cannot be saved: it needs state_dict and load_state_dict."
            )
        self._custom_objects += objects

    def register_save_state_pre_hook(self, hook: Callable[..., None]) -> RemovableHandle:
        """It gets the models, their states and the folder. A state that it removes is not saved."""
        return _added(self._save_model_state_pre_hook, hook)

    def register_load_state_pre_hook(self, hook: Callable[..., None]) -> RemovableHandle:
        """It gets the models and the folder. A model that it removes is not loaded."""
        return _added(self._load_model_state_pre_hook, hook)

    @clock.checkpoint.around
    def save_state(
        self, output_dir: Location | None = None, safe_serialization: bool = True, **save_model_func_kwargs: Any
    ) -> Path:
        clock.counts["saves"] += 1
        project, plugin = self.project_configuration, self._fsdp_plugin
        options = saving.Options(
            [partial(hook, list(self._models)) for hook in self._save_model_state_pre_hook.values()],
            safe_serialization,
            in_shards=bool(plugin and plugin.saves_shards),
            on_each_machine=project.save_on_each_node,
            scaler=self.scaler and self.scaler.state_dict(),
        )
        target = self._series() if project.automatic_checkpoint_naming else _folder(output_dir, "save_state")
        folder = saving.save(self._members(), self._notices, target, project.iteration, options)
        is_numbered = project.automatic_checkpoint_naming
        project.iteration = 1 + (Series.number_of(folder.path.name) if is_numbered else project.iteration)
        return folder.path if is_numbered else Path(output_dir or "")

    @clock.checkpoint.around
    def load_state(
        self,
        input_dir: Location | None = None,
        load_kwargs: dict[str, Any] | None = None,
        **load_model_func_kwargs: Any,
    ) -> None:
        def through_hooks(folder: str) -> list[nn.Module]:
            models = [] if run.is_spread else list(self._models)
            for hook in self._load_model_state_pre_hook.values():
                hook(models, folder)
            return run.models if run.is_spread else list(map(_bare, models))

        run, strict = self._members(), load_model_func_kwargs.get("strict", True)
        options = loading.Options(through_hooks, strict, load_kwargs or {})
        if input_dir is None and self.project_configuration.automatic_checkpoint_naming:
            loading.load_newest(run, self._series(), options)
        elif not (folder := _folder(input_dir, "load_state")).path.is_dir():
            raise InvalidValueError(f"There is no folder {folder} to load a checkpoint from.")
        else:
            loading.load(run, folder, options)
        clock.counts["loads"] += 1

    def get_state_dict(self, model: nn.Module, unwrap: bool = True) -> dict[str, Any]:
        """Of a sharded model all processes must ask together, and only the main one gets the weights."""
        is_sharded = self._engine.layout.degrees.splits_model or self._config.zero_stage == 3
        keeps = self.is_main_process or not is_sharded
        state = whole_state(
            self._engine.layout, _bare(model) if unwrap or self._engine.zero else model, "get_state_dict", keeps
        )
        return state if keeps else {}

    def save(self, obj: Any, f: Any, safe_serialization: bool = False) -> None:
        save(obj, f, self.project_configuration.save_on_each_node, safe_serialization)

    @clock.checkpoint.around
    def save_model(
        self,
        model: nn.Module,
        save_directory: Location,
        max_shard_size: int | str = "10GB",
        safe_serialization: bool = True,
    ) -> None:
        clock.counts["saves"] += 1
        folder, most_bytes = _folder(save_directory, "save_model"), convert_file_size_to_int(max_shard_size)
        state = {modules.plain_name(name): each for name, each in self.get_state_dict(model).items()}
        if (
            self.is_local_main_process
            if self.project_configuration.save_on_each_node and state
            else self.is_main_process
        ):
            with failing_as(f"Could not save the model in {folder}"):
                export.write_model(None, state, folder, most_bytes, is_pickled=not safe_serialization)

    def _members(self) -> Members:
        optimizers = [each.optimizer for each in self._optimizers]
        schedulers = [each.scheduler for each in self._schedulers]
        models = list(map(_bare, self._models))
        prepared = models, optimizers, schedulers, self._dataloaders
        return Members(self._engine, self._preparer, self._custom_objects, self._trackers, *prepared)

    def _series(self) -> Series:
        project = self.project_configuration
        keep = None if project.total_limit is None else kinds.COUNT.read(project.total_limit, "total_limit")
        series = Series(_folder(project.project_dir, "automatic_checkpoint_naming"), keep)
        series.damaged = self._damaged
        return series


def _bare(model: nn.Module) -> Any:
    return extract_model_from_parallel(model, keep_torch_compile=False)


def _folder(location: Location | None, call: str) -> LocalFolder:
    if location is None or "://" in str(location):
        raise InvalidValueError(f"{call} needs a local folder, but has {location!r}.")
    return LocalFolder(Path(kinds.PATH.read(location, f"The folder of {call}")).expanduser().absolute())


def _added(hooks: Any, hook: Callable[..., None]) -> RemovableHandle:
    hooks[(handle := RemovableHandle(hooks)).id] = hook
    return handle
