"""The Accelerator, with Accelerate's arguments and meanings."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

from torch import Tensor, nn

from paceline.compat import _handlers
from paceline.compat._lacking import refuse
from paceline.compat._saving import Location, Saving
from paceline.compat._variables import variable
from paceline.compat._wrappers import Scaler
from paceline.compat.data_loader import skip_first_batches
from paceline.compat.state import AcceleratorState, GradientState, PartialState
from paceline.compat.utils import operations
from paceline.compat.utils.dataclasses import (
    DataLoaderConfiguration,
    FP8BackendType,
    GradientAccumulationPlugin,
    ProfileKwargs,
    ProjectConfiguration,
    TorchDynamoPlugin,
)
from paceline.compat.utils.other import extract_model_from_parallel
from paceline.config import kinds
from paceline.config.deepspeed import adopt
from paceline.config.errors import InvalidValueError, PacelineError
from paceline.config.sites import warn
from paceline.data.turns import joining
from paceline.parallel import precut
from paceline.tracking.facade import Tracking
from paceline.tracking.profiling import profiling
from paceline.tracking.trackers import Trackers
from paceline.training import accounting, clipping
from paceline.training.prepare import Preparer
from paceline.training.unweighted import UnweightedEngine
from paceline.zero.running import Zero

_UNSAID: Any = object()


def _of_loaders(name: str) -> Any:
    return property(
        lambda self: getattr(self.dataloader_config, name), lambda self, new: setattr(self.dataloader_config, name, new)
    )


def _rank_in(dimension: str) -> Any:
    def rank(self: "Accelerator") -> int:
        if self.parallelism_config is None:
            raise PacelineError(f"There is no rank in {dimension} without a parallelism_config.")
        is_active = dimension in self.parallelism_config.active_mesh_dims
        return int(self.torch_device_mesh.get_local_rank(dimension)) if is_active else 0

    return property(rank)


class Accelerator(Saving, Tracking):
    """A loader's batch is each process's own, and a loss is divided by `gradient_accumulation_steps`."""

    def __init__(
        self,
        device_placement: bool = True,
        split_batches: bool = _UNSAID,
        mixed_precision: Any = None,
        gradient_accumulation_steps: int = 1,
        cpu: bool = False,
        dataloader_config: DataLoaderConfiguration | None = None,
        deepspeed_plugin: Any = None,
        fsdp_plugin: Any = None,
        torch_tp_plugin: Any = None,
        megatron_lm_plugin: Any = None,
        rng_types: list[Any] | None = None,
        log_with: Any = None,
        project_dir: Location | None = None,
        project_config: ProjectConfiguration | None = None,
        gradient_accumulation_plugin: GradientAccumulationPlugin | None = None,
        step_scheduler_with_optimizer: bool = True,
        kwargs_handlers: list[Any] | None = None,
        dynamo_backend: Any = None,
        dynamo_plugin: TorchDynamoPlugin | None = None,
        deepspeed_plugins: Any = None,
        parallelism_config: Any = None,
    ) -> None:
        _require_one(dynamo_backend=dynamo_backend, dynamo_plugin=dynamo_plugin)
        _require_one(deepspeed_plugin=deepspeed_plugin, deepspeed_plugins=deepspeed_plugins)
        steps = None if gradient_accumulation_steps == 1 else gradient_accumulation_steps
        _require_one(gradient_accumulation_steps=steps, gradient_accumulation_plugin=gradient_accumulation_plugin)
        handlers = _handlers.by_attribute(kwargs_handlers or [])
        vars(self).update(handlers)
        dynamo, zero = dynamo_plugin or TorchDynamoPlugin(dynamo_backend), deepspeed_plugin or deepspeed_plugins
        plugins = dynamo, zero, fsdp_plugin, torch_tp_plugin, megatron_lm_plugin, parallelism_config
        joining = handlers["init_handler"].to_kwargs() if handlers["init_handler"] else {}
        state = self.state = AcceleratorState(mixed_precision, cpu, *plugins, _from_accelerator=True, **joining)
        # A script may reset the shared state, as TrainingArguments does, and go on with this Accelerator.
        self._take_place(state._world)
        self.device, self.distributed_type, self._notices = state.device, state.distributed_type, state._notices
        self.mixed_precision, self._fsdp_plugin = state.mixed_precision, state.fsdp_plugin
        self.parallelism_config, self.torch_device_mesh = state.parallelism_config, state.device_mesh
        self.deepspeed_plugin = state.deepspeed_plugin
        self._assemble(handlers)
        self._start_windows(gradient_accumulation_plugin, steps)

        launched = {name: getattr(self._config, name) for name in self._config.sources.keys() & _OF_LOADERS}
        self.dataloader_config = dataloader_config or DataLoaderConfiguration(**launched)
        if split_batches is not _UNSAID:
            self.dataloader_config.split_batches = split_batches
        self.project_configuration = project_config or ProjectConfiguration()
        if self.project_dir is None:
            self.project_configuration.set_directories(project_dir or self._config.project_dir)
        self.device_placement, self.step_scheduler_with_optimizer = device_placement, step_scheduler_with_optimizer
        self.rng_types = ["generator"] if rng_types is None else rng_types
        self._trackers = Trackers(log_with, self.logging_dir and str(self.logging_dir), self.is_main_process)
        self.log_with = self._trackers.names
        self._forget_prepared()
        self._forget_registered()
        # Not in the script's own project_dir, which such scripts list and upload.
        accounting.record(self._world, self.device, self._config)

    def _assemble(self, handlers: dict[str, Any]) -> None:
        config, layout, zero = _handlers.configured(self.state._config, handlers), self.state._layout, None
        if self.deepspeed_plugin:
            self._before_deepspeed = config
            config, content = adopt(config, self.deepspeed_plugin.content())
            zero = Zero(layout, config, content)
        self._config, self._engine = config, UnweightedEngine(layout, self.state._loops, config, zero)
        self._preparer = Preparer(self._engine, config, None)
        _handlers.tune(self._engine, self._preparer.precision, handlers)
        self.scaler = self._engine.scaler and Scaler(self._engine.scaler)
        self.native_amp = config.mixed_precision != "no" and not zero

    def _start_windows(self, plugin: GradientAccumulationPlugin | None, steps: int | None) -> None:
        if plugin is None:
            steps = variable(
                "ACCELERATE_GRADIENT_ACCUMULATION_STEPS", steps or self._config.gradient_accumulation_steps
            )
            of_json = self.deepspeed_plugin and self.deepspeed_plugin.get_value("gradient_accumulation_steps")
            steps = of_json if isinstance(of_json, int) and of_json > 1 else 1 if steps == "auto" else steps
            plugin = GradientAccumulationPlugin(kinds.COUNT.read(steps, "gradient_accumulation_steps"))
        state = GradientState(plugin)
        window, loops = self._engine.window, self._engine.loops
        state._window, window.steps = window, state.num_steps
        self.gradient_state = state.copy()  # a later Accelerator has a window of its own
        window.ends_early = (lambda: loops.at_last_batch) if state.sync_with_dataloader else lambda: False

    # Settings

    split_batches, dispatch_batches, even_batches = map(
        _of_loaders, ("split_batches", "dispatch_batches", "even_batches")
    )
    use_seedable_sampler, non_blocking = map(_of_loaders, ("use_seedable_sampler", "non_blocking"))
    use_stateful_dataloader = _of_loaders("use_stateful_dataloader")
    tensor_parallel_rank, context_parallel_rank = _rank_in("tp"), _rank_in("cp")
    data_parallel_rank, data_parallel_shard_rank = _rank_in("dp_replicate"), _rank_in("dp_shard")
    pipeline_parallel_rank = _rank_in("pp")

    multi_device = property(lambda self: self.num_processes > 1 and self.device.type != "cpu")
    is_fsdp2 = is_composable_parallelism_enabled = property(lambda self: self._fsdp_plugin is not None)
    should_save_model = property(lambda self: True)
    deepspeed_config = property(lambda self: self.deepspeed_plugin.deepspeed_config)
    fp8_enabled = property(lambda self: self.mixed_precision == "fp8")
    fp8_backend = property(lambda self: FP8BackendType.AO if self.fp8_enabled else FP8BackendType.NO)
    has_fp8_handler = property(lambda self: self.ao_recipe_handler is not None)
    has_lomo_optimizer = delayed_fp8_autocast = False
    flag_tensor = deepspeed_engine_wrapped = None

    # Training

    @property
    def sync_gradients(self) -> bool:
        return self._engine.window.is_closing

    @sync_gradients.setter
    def sync_gradients(self, value: bool) -> None:
        self._engine.window.is_closing = bool(value)

    @property
    def gradient_accumulation_steps(self) -> int:
        return self._engine.window.steps

    @gradient_accumulation_steps.setter
    def gradient_accumulation_steps(self, steps: int) -> None:
        self._engine.window.steps = kinds.COUNT.read(steps, "gradient_accumulation_steps")
        self.gradient_state.plugin_kwargs["num_steps"] = self._engine.window.steps

    @property
    def step(self) -> int:
        """The micro-batches of the window so far."""
        return 0 if self.sync_gradients else self._engine.window.position

    @step.setter
    def step(self, step: int) -> None:
        window = self._engine.window
        window.position = step % window.steps
        window.is_closing = window.position == 0

    @property
    def optimizer_step_was_skipped(self) -> bool:
        return any(each.step_was_skipped for each in self._optimizers)

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        steps = self.gradient_accumulation_steps if kwargs.pop("scale_wrt_gas", True) else 1
        self._engine.add_loss(loss if steps == 1 else loss / steps, kwargs)

    def accumulate(self, *models: nn.Module) -> AbstractContextManager[None]:
        return self._engine.window.micro_batch()

    def no_sync(self, model: nn.Module) -> AbstractContextManager[None]:
        return self._engine.no_sync()

    @staticmethod
    @contextmanager
    def trigger_sync_in_backward(model: nn.Module) -> Iterator[None]:
        engine = getattr(model, "_engine", None)
        with engine.no_sync(is_syncing=True) if isinstance(engine, UnweightedEngine) else nullcontext():
            yield

    @contextmanager
    def join_uneven_inputs(self, joinables: list[Any], even_batches: bool | None = None) -> Iterator[None]:
        with ExitStack() as stack:
            for sampler in (each.batch_sampler for each in self._dataloaders if even_batches is not None):
                if hasattr(sampler, "even_batches"):
                    stack.callback(setattr, sampler, "even_batches", sampler.even_batches)
                    sampler.even_batches = even_batches
            with self._engine.joining(self._schedulers):
                yield

    def autocast(self, autocast_handler: Any = None) -> AbstractContextManager[Any]:
        options = {"enabled": True} | autocast_handler.to_kwargs() if autocast_handler else {}
        return self._preparer.precision.autocast(**options)

    def maybe_context_parallel(
        self,
        buffers: list[Tensor] | None = None,
        buffer_seq_dims: list[int] | None = None,
        no_restore_buffers: set[Tensor] | None = None,
    ) -> AbstractContextManager[None]:
        team = self._engine.layout.context
        if team.size == 1:
            return nullcontext()
        return precut.cutting(team, buffers or (), buffer_seq_dims or (), no_restore_buffers or ())

    def unscale_gradients(self, optimizer: Any = None) -> None:
        """They are unscaled as each `backward` ends."""

    def clip_grad_norm_(self, parameters: Tensor | Iterable[Tensor], max_norm: float, norm_type: float = 2) -> Tensor:
        listed = self._to_clip(parameters)
        return clipping.clip_norm(self._engine, listed, max_norm, norm_type) if listed else Tensor([0]).sum()

    def clip_grad_value_(self, parameters: Tensor | Iterable[Tensor], clip_value: float) -> None:
        if listed := self._to_clip(parameters):
            clipping.clip_value(self._engine, listed, clip_value)

    def unwrap_model(self, model: nn.Module, keep_fp32_wrapper: bool = True, keep_torch_compile: bool = True) -> Any:
        return extract_model_from_parallel(model, keep_fp32_wrapper, keep_torch_compile)

    def skip_first_batches(self, dataloader: Any, num_batches: int = 0) -> Any:
        return skip_first_batches(dataloader, num_batches)

    def verify_device_map(self, model: nn.Module) -> bool:
        """Whether any part of it is spread over devices."""
        return any(len(vars(each).get("hf_device_map", ())) > 1 for each in model.modules())

    def profile(self, profile_handler: ProfileKwargs | None = None) -> AbstractContextManager[Any]:
        handler = profile_handler or self.profile_handler or ProfileKwargs()  # type: ignore[attr-defined]
        return profiling(self.process_index, handler.output_trace_dir, **handler.options())

    def end_training(self) -> None:
        """Close the trackers. The processes stay connected, and so one may call it alone."""
        self._trackers.finish()

    def lomo_backward(self, loss: Tensor, learning_rate: float) -> None:
        refuse("lomo_backward", "LOMO's fused backward")

    def deepspeed_ulysses_dl_adapter(self, dl: Any, model: nn.Module) -> Any:
        refuse("deepspeed_ulysses_dl_adapter", "DeepSpeed's sequence parallelism")

    # Collectives

    def gather(self, tensor: Any) -> Any:
        return operations.gather(tensor)

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        """Under context parallelism a sample comes once for each part of its sequence."""
        engine = self._engine
        gathered = joining.gather_samples(engine.team, engine.loops, input_data, use_gather_object)
        is_in_parts = engine.layout.context.size > 1 and joining.has_only_tensors(gathered)
        return operations.gather_among(engine.layout.context, gathered) if is_in_parts else gathered

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        return operations.reduce(tensor, reduction, scale)

    def pad_across_processes(self, tensor: Any, dim: int = 0, pad_index: int = 0, pad_first: bool = False) -> Any:
        return operations.pad_across_processes(tensor, dim, pad_index, pad_first)

    def _to_clip(self, parameters: Tensor | Iterable[Tensor]) -> list[Tensor]:
        if not (listed := [parameters] if isinstance(parameters, Tensor) else list(parameters)):
            warn("There is nothing to clip: a generator of parameters can be used only once.")
        return listed


_OF_LOADERS = ("split_batches", "dispatch_batches")


def _require_one(**arguments: Any) -> None:
    if all(each is not None for each in arguments.values()):
        raise InvalidValueError(f"Pass only one of {' and '.join(arguments)}.")
