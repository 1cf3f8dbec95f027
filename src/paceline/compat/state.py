"""The state that all of a process's Accelerators share."""

import functools
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, ClassVar

import torch
import torch.distributed as dist

from paceline.compat import _configuring
from paceline.compat._lacking import refuse
from paceline.compat._variables import switch, variable
from paceline.compat.utils.dataclasses import DistributedType, TorchDynamoPlugin
from paceline.config import settings
from paceline.config.conventions import ACCELERATES
from paceline.config.errors import InvalidValueError, PacelineError
from paceline.data import gathering
from paceline.data.loops import Loops
from paceline.data.turns.loader import remainder_of
from paceline.runtime import world
from paceline.runtime.layout import Layout
from paceline.runtime.processes import Processes
from paceline.state.named.saving import Notices
from paceline.training.window import Window
from paceline.tuning.pinning import tune_process

Function = Callable[..., Any]


def is_initialized() -> bool:
    return bool(AcceleratorState._shared_state)


def do_nothing(*args: Any, **kwargs: Any) -> None:
    return None


class Roles(Processes):
    """What the states and the Accelerator all have."""

    distributed_type: DistributedType

    @property
    def use_distributed(self) -> bool:
        return self.num_processes > 1

    @contextmanager
    def split_between_processes(self, inputs: Any, apply_padding: bool = False) -> Iterator[Any]:
        is_divisible = self.num_processes > 1 and not isinstance(inputs, str) and hasattr(inputs, "__getitem__")
        yield gathering.own_part(self._world, inputs, apply_padding)[0] if is_divisible else inputs

    def on_main_process(self, function: Function | None = None) -> Function:
        return _only_if(self.is_main_process, function)

    def on_local_main_process(self, function: Function | None = None) -> Function:
        return _only_if(self.is_local_main_process, function)

    def on_last_process(self, function: Function) -> Function:
        return _only_if(self.is_last_process, function)

    def on_process(self, function: Function | None = None, process_index: int | None = None) -> Function:
        return _only_if(self.process_index == process_index or self.num_processes == 1, function)

    def on_local_process(self, function: Function | None = None, local_process_index: int | None = None) -> Function:
        return _only_if(self.local_process_index == local_process_index or self.num_processes == 1, function)


class _Shared(Roles):
    _shared_state: ClassVar[dict[str, Any]]

    @property
    def initialized(self) -> bool:
        return bool(self._shared_state)

    def destroy_process_group(self, group: Any = None) -> None:
        if dist.is_initialized():
            dist.destroy_process_group(group)

    def __getattr__(self, name: str) -> Any:
        """transformers keeps states past a reset, and in pickles."""
        if name == "_world" and (job := world.current()):
            return job
        hint = "" if vars(self) else " The state has been reset; make a new one."
        raise AttributeError(f"{type(self).__name__} has no attribute {name!r}.{hint}")

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name in _PLAIN}

    def __repr__(self) -> str:
        where = f"process {self.process_index} of {self.num_processes} on {self.device}"
        precision = f", mixed precision {self.mixed_precision}" if "mixed_precision" in vars(self) else ""
        return f"Paceline: {self.distributed_type.value}, {where}{precision}"


_PLAIN = {"process_index", "local_process_index", "num_processes", "device", "backend", "distributed_type", "debug"}


class PartialState(_Shared):
    """This process's place in its job. The first one joins the job."""

    _shared_state: ClassVar[dict[str, Any]] = {}

    def __init__(self, cpu: bool = False, **kwargs: Any) -> None:
        self.__dict__ = self._shared_state
        if self.initialized:
            return
        if kwargs.get("_use_sagemaker_dp"):
            refuse("SageMaker's data parallelism", "its library")
        if kwargs.get("init_method") not in (None, "env://") and not dist.is_initialized():
            refuse("init_method", "a rendezvous other than the launcher's")
        cpu = cpu or switch("ACCELERATE_USE_CPU") or variable("ACCELERATE_TORCH_DEVICE") == "cpu"
        given = {"cpu": cpu or None, "timeout": kwargs.get("timeout"), "enable_cpu_affinity": switch(_AFFINITY, None)}
        config = replace(settings.resolve(given), conventions=ACCELERATES)
        job, device = world.join(config)
        if job.size == 1 and variable("ACCELERATE_TORCH_DEVICE"):
            device = torch.device(variable("ACCELERATE_TORCH_DEVICE"))
        tune_process(job, device, config)
        if job not in _of_jobs:
            _of_jobs[job] = Loops(job.rank), Notices(job)
            job.cleanup.callback(_forget_job)
        self._take_place(job)
        self._loops, self._notices = _of_jobs[job]
        self.device, self.debug, self.fork_launched = device, switch("ACCELERATE_DEBUG_MODE"), False
        self.backend = None if job.size == 1 else dist.get_default_backend_for_device(device)
        several = getattr(DistributedType, f"MULTI_{device.type.upper()}", DistributedType.MULTI_GPU)
        self.distributed_type = several if job.size > 1 else DistributedType.NO
        if switch("ACCELERATE_USE_DEEPSPEED"):
            self.distributed_type = DistributedType.DEEPSPEED

    @staticmethod
    def _reset_state() -> None:
        PartialState._shared_state.clear()

    @property
    def default_device(self) -> torch.device:
        return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")

    def set_device(self) -> None:
        if self.device.type != "cpu":
            torch.accelerator.set_device_index(self.device.index or 0)


class AcceleratorState(_Shared):
    """The precision and the layout. A later one may add plugins to it, but not change the precision."""

    _shared_state: ClassVar[dict[str, Any]] = {}

    def __init__(
        self,
        mixed_precision: str | None = None,
        cpu: bool = False,
        dynamo_plugin: Any = None,
        deepspeed_plugin: Any = None,
        fsdp_plugin: Any = None,
        torch_tp_plugin: Any = None,
        megatron_lm_plugin: Any = None,
        parallelism_config: Any = None,
        _from_accelerator: bool = False,
        **kwargs: Any,
    ) -> None:
        self.__dict__ = self._shared_state
        if megatron_lm_plugin or switch("ACCELERATE_USE_MEGATRON_LM"):
            refuse("megatron_lm_plugin", "Megatron-LM")
        if torch_tp_plugin:
            raise InvalidValueError("torch_tp_plugin is no longer used. Pass parallelism_config.")
        precision = None if mixed_precision is None else str(getattr(mixed_precision, "value", mixed_precision))
        if self.initialized:
            self._require_same(precision, cpu)
            if not (deepspeed_plugin or fsdp_plugin or parallelism_config):
                return
        partial = PartialState(cpu, **kwargs)
        plugins = _configuring.Plugins(
            deepspeed_plugin, fsdp_plugin, parallelism_config, dynamo_plugin or TorchDynamoPlugin()
        )
        config, plugins = _configuring.configure(precision or vars(self).get("mixed_precision"), plugins)
        layout = Layout(partial._world, partial.device, config)
        vars(self).update(vars(partial))
        self._config, self._layout, self._loops.rank = config, layout, layout.data.rank
        self.mixed_precision, self.dynamo_plugin, self.torch_tp_plugin = config.mixed_precision, plugins.dynamo, None
        self.deepspeed_plugins, self.fsdp_plugin = plugins.deepspeed, plugins.fsdp
        self.parallelism_config = plugins.parallelism or _configuring.parallelism_of(layout.degrees)
        self.device_mesh: Any = self.parallelism_config and self.parallelism_config.get_device_mesh(self.device.type)
        if plugins.deepspeed or plugins.fsdp:
            self.distributed_type = DistributedType.DEEPSPEED if plugins.deepspeed else DistributedType.FSDP
            partial.distributed_type = self.distributed_type if plugins.deepspeed else partial.distributed_type

    @staticmethod
    def _reset_state(reset_partial_state: bool = False) -> None:
        AcceleratorState._shared_state.clear()
        if reset_partial_state:
            PartialState._reset_state()

    @property
    def is_fsdp2(self) -> bool:
        return self.fsdp_plugin is not None

    @property
    def deepspeed_plugin(self) -> Any:
        return _configuring.selected(self.deepspeed_plugins)

    def get_deepspeed_plugin(self, name: str) -> Any:
        return self.deepspeed_plugins[name]

    def select_deepspeed_plugin(self, name: str | None = None) -> None:
        for plugin in self.deepspeed_plugins.values():
            plugin.selected = False
        self.deepspeed_plugins[name].select(_from_accelerator_state=True)

    def _require_same(self, precision: str | None, cpu: bool) -> None:
        if (precision or self.mixed_precision) != self.mixed_precision or (cpu and self.device.type != "cpu"):
            raise InvalidValueError(
                f"This process's first Accelerator chose {self.mixed_precision!r} on {self.device}, and a later one "
                "cannot change mixed_precision or cpu."
            )


class GradientState:
    """Where the latest Accelerator is in accumulation, and in its loader."""

    _shared_state: ClassVar[dict[str, Any]] = {}

    def __init__(self, gradient_accumulation_plugin: Any = None) -> None:
        self.__dict__ = self._shared_state
        if not self.initialized:
            self.plugin_kwargs: dict[str, Any] = {}
            self._window: Window | None = None
            self._is_syncing = True
        if gradient_accumulation_plugin is not None:
            self.plugin_kwargs = gradient_accumulation_plugin.to_kwargs()

    def copy(self) -> "GradientState":
        vars(other := object.__new__(GradientState)).update(vars(self))
        return other

    @staticmethod
    def _reset_state() -> None:
        GradientState._shared_state.clear()

    @property
    def initialized(self) -> bool:
        return bool(self._shared_state)

    @property
    def sync_gradients(self) -> bool:
        return self._window.is_closing if self._window else self._is_syncing

    @sync_gradients.setter
    def sync_gradients(self, value: bool) -> None:
        self._set_sync_gradients(value)

    def _set_sync_gradients(self, sync_gradients: bool) -> None:
        self._is_syncing = bool(sync_gradients)
        if self._window:
            self._window.is_closing = self._is_syncing

    @property
    def num_steps(self) -> int:
        return int(self.plugin_kwargs.get("num_steps", 1))

    @property
    def adjust_scheduler(self) -> bool:
        return bool(self.plugin_kwargs.get("adjust_scheduler", False))

    @property
    def sync_with_dataloader(self) -> bool:
        return bool(self.plugin_kwargs.get("sync_with_dataloader", True))

    @property
    def dataloader_references(self) -> list[Any]:
        return [None, *(loop.owner for loop in PartialState()._loops.running())]

    @property
    def active_dataloader(self) -> Any:
        return self.dataloader_references[-1]

    @property
    def in_dataloader(self) -> bool:
        return self.active_dataloader is not None

    @property
    def end_of_dataloader(self) -> bool:
        return PartialState()._loops.at_last_batch

    @property
    def remainder(self) -> int:
        return remainder_of(next(reversed(PartialState()._loops.running()), None))


_AFFINITY = "ACCELERATE_CPU_AFFINITY"
_of_jobs: "weakref.WeakKeyDictionary[world.World, tuple[Loops, Notices]]" = weakref.WeakKeyDictionary()


def _forget_job() -> None:
    _of_jobs.clear()
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def _only_if(is_chosen: bool, function: Function | None) -> Function:
    if function is None:
        return functools.partial(_only_if, is_chosen)
    if not callable(function):
        raise PacelineError(f"This decorator needs a function, but got {function!r}. Pass the index by name.")
    return function if is_chosen else functools.wraps(function)(lambda *_, **__: None)
