"""The object that a script talks to. It holds the parts and delegates."""

import os
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from datetime import timedelta
from typing import Any, Literal, TypeVar, overload

from torch import Tensor, nn
from torch.utils.data import DataLoader

from paceline.checkpoint.background import PendingSave
from paceline.checkpoint.storage import folder_at
from paceline.config import kinds, settings
from paceline.config.deepspeed import DeepSpeed, adopt
from paceline.config.errors import PacelineError
from paceline.config.parallelism import Parallelism
from paceline.data import gathering
from paceline.data.loader import LoaderOptions, PreparedLoader
from paceline.data.loops import Loops
from paceline.precision.scaler import LossScaler
from paceline.runtime import collectives
from paceline.runtime.layout import Layout
from paceline.runtime.processes import Processes
from paceline.runtime.world import join
from paceline.state import weights
from paceline.state.checkpoints import Checkpoints
from paceline.state.run import Run
from paceline.tracking.facade import Tracking
from paceline.tracking.trackers import Trackers
from paceline.training import accounting, clipping
from paceline.training.announcing import Announcer
from paceline.training.engine import Engine
from paceline.training.optimizer import stepper_of
from paceline.training.pipelining.stepping import pipeline_step
from paceline.training.prepare import Preparer
from paceline.tuning.pinning import tune_process
from paceline.zero.running import Zero

T = TypeVar("T")
M = TypeVar("M", bound=nn.Module)
Location = str | os.PathLike[str]


class Accelerator(Processes, Tracking):
    """Runs a training loop on however many processes were started, with the result of one.

    An argument left as None comes from `paceline launch`'s flags, the environment, its config file or the default.
    Every process must make the calls that involve the others in the same order.
    """

    def __init__(
        self,
        *,
        mixed_precision: str | None = None,
        gradient_accumulation_steps: int | None = None,
        split_batches: bool | None = None,
        dispatch_batches: bool | None = None,
        cpu: bool | None = None,
        parallelism: Parallelism | None = None,
        deepspeed: DeepSpeed | None = None,
        activation_checkpointing: bool | None = None,
        compile: bool | str | None = None,
        gradient_compression: str | None = None,
        powersgd_rank: int | None = None,
        tune: bool | None = None,
        enable_cpu_affinity: bool | None = None,
        transport: str | None = None,
        timeout: float | timedelta | None = None,
        quiet: bool | None = None,
        log_with: Any = None,
        project_dir: Location | None = None,
        keep_checkpoints: int | None = None,
    ) -> None:
        if not isinstance(parallelism := parallelism or Parallelism(), Parallelism):
            raise PacelineError(f"parallelism is {parallelism!r}, but must be such as Parallelism(shard=2).")
        if not isinstance(deepspeed := deepspeed or DeepSpeed(), DeepSpeed):
            raise PacelineError(f"deepspeed is {deepspeed!r}, but must be such as DeepSpeed(zero_stage=2).")
        config, json = adopt(settings.resolve(locals() | vars(parallelism) | deepspeed.arguments()), deepspeed.config)
        self.config = config
        """The settings in force, from whichever source."""
        world, device = join(config)
        self.device = device
        """Where this process computes."""
        self._take_place(world)
        self._layout = Layout(self._world, self.device, config)
        self._team = self._layout.data
        self._loops = Loops(self._team.rank)
        self._engine = Engine(
            self._layout, self._loops, config, Zero(self._layout, config, json) if config.zero_stage else None
        )
        self._preparer = Preparer(self._engine, config, parallelism.tensor_plan)
        self._trackers = Trackers(log_with, config.project_dir, self.is_main_process)
        self._checkpoints = Checkpoints(Run(self._engine, self._preparer, [], self._trackers), self.device, config)
        self._announcer = Announcer(self._engine, config)
        tune_process(world, self.device, config)
        world.add_retrier(self._preparer)
        accounting.record(world, self.device, config)

    # Training

    def prepare(self, *objects: Any) -> Any:
        """Set up models, optimizers, schedulers and loaders, and return them in the order given."""
        prepared = self._preparer.prepare(objects)
        for loader in (each for each in prepared if isinstance(each, PreparedLoader)):
            self._announcer.announce(loader)
        return prepared[0] if len(prepared) == 1 else tuple(prepared)

    def prepare_model(self, model: M, *, shard: bool = True) -> M:
        """Prepare one model. With `shard=False` it stays whole on every process, while others are sharded."""
        if not isinstance(model, nn.Module):
            raise PacelineError(f"prepare_model needs a model, but got {type(model).__name__}.")
        if not shard:
            self._preparer.keep_whole(model)
        self._preparer.prepare([model])
        return model

    def prepare_data_loader(
        self,
        data_loader: DataLoader[Any],
        device_placement: bool | None = None,
        *,
        split: bool | None = None,
        split_batches: bool | None = None,
        dispatch_batches: bool | None = None,
        collate_whole: bool = False,
    ) -> PreparedLoader:
        """Prepare one loader with options of its own.

        `split=False` says that each process already has its own data. `collate_whole` collates the global batch
        and then slices it, for collators that mix samples. `device_placement=False` leaves batches on the CPU.
        """
        if not isinstance(data_loader, DataLoader):
            raise PacelineError(f"prepare_data_loader needs a DataLoader, but got {type(data_loader).__name__}.")
        options = LoaderOptions(
            split,
            self.config.split_batches if split_batches is None else split_batches,
            self.config.dispatch_batches if dispatch_batches is None else dispatch_batches,
            collate_whole,
            None if device_placement is False else self.device,
        )
        prepared = self._preparer.loader(data_loader, options)
        self._announcer.announce(prepared)
        return prepared

    def backward(
        self,
        loss: Tensor,
        count: float | Tensor | None = None,
        reduction: str | None = None,
        *,
        gradient: Tensor | None = None,
        retain_graph: bool | None = None,
        create_graph: bool = False,
        inputs: Any = None,
    ) -> None:
        """Add the gradient of the global batch's loss to each `.grad`, given this process's `loss`.

        How the loss was reduced is read from its graph. To say it yourself, pass `count`, the number of items that
        it is a mean over, or `reduction`, "mean" or "sum". The other arguments are those of `Tensor.backward`.
        """
        self._announcer.announce()
        self._engine.backward(
            loss,
            count,
            reduction,
            gradient,
            retain_graph=retain_graph,
            create_graph=create_graph,
            inputs=inputs,
        )

    def pipeline_step(
        self,
        function: Callable[..., T],
        *batch: Any,
        count: Callable[..., Any] | None = None,
        reduction: str | None = None,
    ) -> T:
        """`backward(function(*batch))`, in micro-batches if there is a pipeline. Returns the result, detached.

        The function returns the loss: alone, first in a tuple, or under the name "loss". Under `torch.no_grad()` there
        is no backward, and it may return anything. `count` is a function of the micro-batch.
        """
        self._announcer.announce()
        return pipeline_step(self._engine, function, batch, count, reduction)  # type: ignore[no-any-return]

    def accumulate(self, *models: nn.Module) -> AbstractContextManager[None]:
        """One micro-batch. Optimizers step at the end of each window, and on a loader's last batch."""
        return self._engine.window.micro_batch()

    def no_sync(self, model: nn.Module | None = None) -> AbstractContextManager[None]:
        """Leave gradients unsummed until the next backward outside this context, or the next clip or step."""
        return self._engine.no_sync()

    @property
    def sync_gradients(self) -> bool:
        """Whether this micro-batch ends its window."""
        return self._engine.window.is_closing

    @property
    def gradient_accumulation_steps(self) -> int:
        """How many micro-batches make a window, and so one step. It can be set."""
        return self._engine.window.steps

    @gradient_accumulation_steps.setter
    def gradient_accumulation_steps(self, steps: int) -> None:
        self._engine.set_accumulation_steps(kinds.COUNT.read(steps, "gradient_accumulation_steps"))

    @property
    def mixed_precision(self) -> str:
        """One of `no`, `bf16`, `fp16` and `fp8`."""
        return self.config.mixed_precision

    @property
    def scaler(self) -> LossScaler | None:
        """What scales the loss under fp16. None in any other precision, and under DeepSpeed, which has its own."""
        return self._engine.scaler

    @property
    def optimizer_step_was_skipped(self) -> bool:
        """Whether an optimizer left out its last step because fp16 gradients overflowed."""
        return any(stepper and stepper.was_skipped for stepper in map(stepper_of, self._engine.optimizers))

    def autocast(self) -> AbstractContextManager[Any]:
        """Mixed precision for code outside a prepared model's forward, which has it already."""
        return self._preparer.precision.autocast()

    def clip_grad_norm_(self, parameters: Tensor | Iterable[Tensor], max_norm: float, norm_type: float = 2) -> Tensor:
        """Clip the window's gradient and return its norm. Before the window's end, do nothing and return 0."""
        return clipping.clip_norm(self._engine, parameters, max_norm, norm_type)

    def clip_grad_value_(self, parameters: Tensor | Iterable[Tensor], clip_value: float) -> None:
        """Clamp each element of the window's gradient. Before the window's end, do nothing."""
        clipping.clip_value(self._engine, parameters, clip_value)

    def unwrap_model(self, model: nn.Module, keep_torch_compile: bool = True) -> nn.Module:
        """The model itself, since `prepare` wraps nothing; or the one inside `torch.compile`'s wrapper."""
        return model if keep_torch_compile else getattr(model, "_orig_mod", model)

    def get_state_dict(self, model: nn.Module) -> dict[str, Any]:
        """The model's whole weights under their original names. For a split model, all processes must call it."""
        return weights.whole_state(self._layout, self.unwrap_model(model, keep_torch_compile=False), "get_state_dict")

    def end_training(self) -> None:
        """Close the trackers, wait for all processes and any background save, and check that the copies are equal."""
        self._trackers.finish()
        self._checkpoints.wait("end_training")
        if self._world.is_alive:
            self._engine.audit.check()

    # Checkpoints

    @overload
    def save_state(self, path: Location | None = None, blocking: Literal[True] = True) -> str: ...
    @overload
    def save_state(self, path: Location | None = None, *, blocking: Literal[False]) -> PendingSave: ...
    @overload
    def save_state(self, path: Location | None = None, blocking: bool = True) -> str | PendingSave: ...
    def save_state(self, path: Location | None = None, blocking: bool = True) -> str | PendingSave:
        """Save all that the run needs to go on, and return the folder: `path`, or the next under `project_dir`.

        With `blocking=False`, return a handle as soon as the state is copied, and write it in the background.
        """
        return self._checkpoints.save(path, blocking)

    def load_state(self, path: Location | None = None, *, skip: Iterable[str] = ()) -> str | None:
        """Go on from the checkpoint in `path`, or the newest under `project_dir`. Return its folder, or None.

        `skip` names kinds of state to leave as they are, such as "optimizers" or "loaders".
        """
        folder = self._checkpoints.load(path, skip)
        self._announcer.say(f"loaded {folder_at(folder)}" if folder else "there is no checkpoint to load yet")
        return folder

    def register_for_checkpointing(self, *objects: Any) -> None:
        """Also save and load dataclasses, dicts, namespaces, random generators, or whatever has a `state_dict`."""
        self._checkpoints.register(objects)

    def save_model(self, model: nn.Module, save_directory: Location, max_shard_size: int | str = "10GB") -> None:
        """Write the model's weights as safetensors, in the layout that `from_pretrained` loads."""
        self._checkpoints.save_model(model, save_directory, max_shard_size)

    def load_model(self, model: nn.Module, path: Location) -> None:
        """Fill a prepared model from a file, folder or Hub id. Of a split model, each process reads only its part."""
        weights.load_weights(self._world, model, path)

    @property
    def should_stop(self) -> bool:
        """Whether any process has had SIGTERM or SIGUSR1. All must read it at the same points."""
        self._loops.is_stopping = self._world.should_stop()
        return self._loops.is_stopping

    @property
    def project_dir(self) -> str | None:
        """The folder or URL for numbered checkpoints, logs and timings, if there is one."""
        return self.config.project_dir

    # Processes

    @property
    def transport(self) -> str:
        """What carries tensors on this device between processes: "shm", "gloo", "shm+gloo", "nccl" and so on."""
        return self._world.transport(self.device)

    def split_between_processes(self, inputs: T, apply_padding: bool = False) -> AbstractContextManager[T]:
        """This process's part of a list, tuple, tensor or dict of them. `gather_for_metrics` joins the results."""
        return gathering.split_between_processes(self._team, self._loops, inputs, apply_padding)

    def same_randomness(self) -> AbstractContextManager[None]:
        """Random draws in this context agree on all processes, also inside a loop."""
        return self._world.streams.shared()

    # Collectives, over any nesting

    def gather(self, tensor: Any, *, grad: bool = False) -> Any:
        """Join the processes' values along the first dimension, in rank order. `grad` keeps them differentiable."""
        self._engine.has_gathered_gradients |= grad
        return (gathering.gather_with_gradients if grad else gathering.gather)(self._team, self._loops, tensor)

    def gather_for_metrics(self, input_data: Any) -> Any:
        """Each sample's results once, in the order of the data: for one batch, or for a whole loop after it."""
        return gathering.gather_for_metrics(self._team, self._loops, input_data)

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        """The "sum", "mean", "min" or "max" over the processes, times `scale`."""
        return gathering.reduce(self._team, self._loops, tensor, reduction, scale)

    def mean(self, value: Any, count: float | Tensor | None = None) -> Any:
        """The global batch's mean, given this process's: weighted by `count`, as a loss is, or else by samples."""
        return self._engine.means.mean(value, count)

    def broadcast(self, tensor: Any, from_process: int = 0) -> Any:
        """The value that process `from_process` has, on every process."""
        return collectives.broadcast(self._world, tensor, from_process)

    def pad_across_processes(self, tensor: Any, dim: int = 0, pad_index: float = 0, pad_first: bool = False) -> Any:
        """Pad each tensor to the greatest length that it has in `dim` on any process."""
        return collectives.pad(self._team, tensor, dim, pad_index, pad_first)
