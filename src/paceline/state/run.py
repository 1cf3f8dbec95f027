"""Everything of a run that a checkpoint holds. The keys here are part of the checkpoint format."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from paceline.checkpoint.draft import digest
from paceline.checkpoint.storage import failing_as
from paceline.config import internals
from paceline.config.errors import PacelineError, require_same
from paceline.config.sites import warn
from paceline.parallel.empty import require_filled
from paceline.runtime import stateful
from paceline.runtime.team import Team
from paceline.state import compression, gradients, modules, optimizers
from paceline.state.stages import with_other_stages
from paceline.tensors import nested
from paceline.tensors.optimizers import parameters_of
from paceline.tensors.sharded import is_split
from paceline.tracking.trackers import Trackers
from paceline.training.engine import Engine
from paceline.training.prepare import Preparer


@dataclass
class Run:
    engine: Engine
    preparer: Preparer
    registered: list[Any] = field(default_factory=list)
    trackers: Trackers | None = None

    @property
    def objects(self) -> list[Any]:
        """What is registered and not saved anyway."""
        prepared = set(map(id, (*self.preparer.models, *self.engine.optimizers, *self.preparer.schedulers)))
        return list({id(each): each for each in self.registered if id(each) not in prepared}.values())

    def members(self) -> dict[str, list[Any]]:
        return {
            "models": self.preparer.models,
            "optimizers": self.engine.optimizers,
            "schedulers": self.preparer.schedulers,
            "objects": self.objects,
        }

    @property
    def team(self) -> Team:
        """Those that load it together."""
        return self.engine.world

    def parameter_names(self) -> tuple[dict[int, str], dict[str, Tensor]]:
        """A name for each parameter, by its id, and the parameters that are in no prepared model."""
        self.engine.adopt_optimizer_parameters()
        names: dict[int, str] = {}
        for number, model in enumerate(self.preparer.models):
            for name, parameter in model.named_parameters():
                names.setdefault(id(parameter), f"{number}/{modules.plain_name(name)}")
        bare = [each for each in self.engine.gradients.parameters if id(each) not in names]
        optimized = set(map(id, self.engine.optimizer_parameters()))
        kept = {f"bare/{at}": each for at, each in enumerate(each for each in bare if id(each) in optimized)}
        return names | {id(each): name for name, each in kept.items()}, kept

    def collect(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The state that all processes have alike, and this one's own. Tensors are not copied."""
        engine, world = self.engine, self.engine.world
        holder = engine.zero and engine.zero.holder
        if engine.zero:
            engine.zero.require_idle("save_state")
        engine.buffers.make_equal("save_state")
        engine.reunite()
        names, bare = self.parameter_names()
        shared: dict[str, Any] = {"kinds": {key: list(map(kind_of, each)) for key, each in self.members().items()}}
        own: dict[str, Any] = {"random": world.streams.state()}

        @failing_as("Could not collect the state to save")
        def collect() -> tuple[dict[str, list[str]], list[int], list[bool]]:
            for model in self.preparer.models:
                require_filled(model)
            shared["models"] = list(map(modules.weights_of, self.preparer.models))
            shared["parameters"] = bare
            shared["optimizers"] = [
                holder.optimizer_state() if holder else each.state_dict() for each in engine.optimizers
            ]
            shared["optimized"] = [optimized_names(each, names) for each in engine.optimizers]
            shared["schedulers"] = list(map(optimizers.scheduler_state, self.preparer.schedulers))
            shared["scaler"] = holder.scale_state() if holder else engine.scaler and engine.scaler.state_dict()
            shared["window"] = gradients.window_state(engine)
            shared["objects"] = list(map(state_of, self.objects))
            own["gradients"], of_shards = gradients.own_gradients(engine, names)
            if engine.layout.degrees.splits_model:
                shared["gradients"], shared["data_ranks"] = of_shards, engine.layout.data_ranks
            compression.collect(engine, names, shared, own)
            if self.trackers and self.trackers.names and world.rank == 0:
                own["trackers"] = self.trackers_state()
            own["loaders"] = engine.roster.state()
            digests = [
                digest(state, f"objects/{at}") if world.size > 1 else 0 for at, state in enumerate(shared["objects"])
            ]
            return shared["kinds"], digests, [any(map(is_split, nested.tensors(each))) for each in shared["objects"]]

        kinds, digests, are_split = zip(*world.exchange_result("save_state", collect), strict=True)
        require_same("what to save", kinds, "Prepare and register the same objects on every process.")
        differing = [at for at, column in enumerate(zip(*digests, strict=True)) if len(set(column)) > 1]
        for at in differing:
            if any(side[at] for side in are_split):
                raise PacelineError(
                    f"Registered object {at} has tensors of a split model, and also state that differs between the "
                    "processes. Register the two as separate objects. In a pipeline, prepare a copy of the model."
                )
        if holder:
            shared["models"], shared["optimizers"] = holder.gathered((shared["models"], shared["optimizers"]))
        if engine.pipeline:
            shared["gradients"] = with_other_stages(engine.pipeline.team, shared["gradients"])
            for state in shared["optimizers"]:
                state["state"] = with_other_stages(engine.pipeline.team, state["state"])
        own["objects"] = [state if at in differing else None for at, state in enumerate(shared["objects"])]
        shared["objects"] = [None if at in differing else state for at, state in enumerate(shared["objects"])]
        shared["own_objects"] = differing
        for fault in self.unknown_schedulers() if world.rank == 0 else ():
            warn(f"{fault}, so its state is not saved.")
        return shared, own

    def trackers_state(self) -> dict[str, Any] | None:
        if self.trackers is None:
            return None
        self.trackers.open()  # or a run that has logged nothing yet would have no id to go on with
        return self.trackers.state_dict()

    def unknown_schedulers(self) -> list[str]:
        """torch's schedulers leave this key in the optimizer."""
        scheduled = [getattr(each, "optimizer", None) for each in (*self.preparer.schedulers, *self.objects)]
        faults = [
            f"Optimizer {number} has a scheduler that was not passed to prepare"
            for number, optimizer in enumerate(self.engine.optimizers)
            if "initial_lr" in optimizer.param_groups[0] and not any(each is optimizer for each in scheduled)
        ]
        return [] if faults and any(map(_may_hold_a_scheduler, self.objects)) else faults


def kind_of(member: Any) -> str:
    return type(getattr(member, "_orig_mod", member) if isinstance(member, nn.Module) else member).__name__


def state_of(member: Any) -> Any:
    return modules.weights_of(member) if isinstance(member, nn.Module) else stateful.state_of(member)


def _may_hold_a_scheduler(member: Any) -> bool:
    def has_count(state: Any) -> bool:
        items = nested.children(state) or {}
        return "last_epoch" in items or any(map(has_count, items.values()))

    try:
        return has_count(state_of(member))
    except Exception:  # it may have no state before its first update
        return True


def optimized_names(optimizer: Any, names: dict[int, str]) -> list[str]:
    return [f"{names[id(each)]} {tuple(internals.whole_shape(each))}" for each in parameters_of(optimizer)]
