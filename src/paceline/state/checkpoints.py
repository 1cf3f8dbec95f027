"""`save_state`, `load_state` and `save_model`: the order of their steps."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from paceline.checkpoint import codec, export, writing
from paceline.checkpoint.background import PendingSave, background_of
from paceline.checkpoint.draft import make_draft
from paceline.checkpoint.manifest import DamageError
from paceline.checkpoint.memory import without_collections
from paceline.checkpoint.reading import opened
from paceline.checkpoint.series import Series
from paceline.checkpoint.storage import Folder, failing_as, folder_at
from paceline.config import kinds
from paceline.config.clock import clock
from paceline.config.errors import PacelineError, require_same
from paceline.config.settings import Config
from paceline.config.sites import warn
from paceline.runtime import stateful
from paceline.runtime.devices import synchronize
from paceline.state import modules
from paceline.state.restore import KINDS, Restore
from paceline.state.run import Run
from paceline.state.weights import whole_state
from paceline.tensors import nested
from paceline.training.optimizer import stepper_of
from paceline.training.scheduler import PreparedScheduler

_KIND = kinds.one_of(*KINDS)


class Checkpoints:
    def __init__(self, run: Run, device: torch.device, config: Config) -> None:
        if config.keep_checkpoints is not None and config.project_dir is None:
            raise PacelineError("keep_checkpoints prunes the numbered checkpoints under project_dir. Set that too.")
        self._run, self._world, self._device = run, run.engine.world, device
        self._series = config.project_dir and Series(folder_at(config.project_dir), config.keep_checkpoints)
        self._preparer = run.preparer

    def register(self, objects: Sequence[Any]) -> None:
        for each in objects:
            has_state = stateful.has_state_dict(each) or stateful.is_generator(each) or stateful.is_record(each)
            if isinstance(each, type) or not has_state:
                raise PacelineError(
                    f"register_for_checkpointing got a {type(each).__name__}, which lacks a state_dict or a "
                    "load_state_dict method. Keep plain values in a dataclass or a dict, and register that."
                )
            if stateful.is_record(each):  # now, and not at the first save
                codec.Encoder().encode(stateful.state_of(each), f"the registered {type(each).__name__}")
        for each in (each.scheduler if isinstance(each, PreparedScheduler) else each for each in objects):
            if not any(each is member for members in self._run.members().values() for member in members):
                self._preparer.require_not_missed("objects")
            self._run.registered.append(each)

    def wait(self, call: str) -> None:
        if failure := background_of(self._world).settle(self._world, call):
            raise failure

    @clock.checkpoint.around
    @without_collections()
    def save(self, path: object, blocking: bool) -> str | PendingSave:
        clock.counts["saves"] += 1
        world, background = self._world, background_of(self._world)
        earlier_failure = background.settle(world, "save_state")
        try:
            target = self._agreed_target("save_state", path, f"blocking={bool(blocking)}")
            draft = make_draft(world, *self._run.collect())
            if blocking:
                synchronize(draft.tensors.values())  # the writing threads are on other streams than the script
                return writing.write(world, draft, target)
            staged: dict[str, torch.Tensor] = {}
            stage = failing_as("Could not copy the state")(lambda: staged.update(background.stage(draft.tensors)))
            world.exchange_result("save_state", stage)
            draft = replace(draft, tensors=staged)
            return background.start(world, lambda group: writing.write(world, draft, target, group))
        finally:
            if earlier_failure:  # only now, so that an old failure does not cost this checkpoint too
                raise earlier_failure

    @clock.checkpoint.around
    @without_collections()
    def load(self, path: object, skip: Iterable[str]) -> str | None:
        self.wait("load_state")
        skipped = sorted({_KIND.read(each, "A kind to skip") for each in ([skip] if isinstance(skip, str) else skip)})
        target = self._agreed_target("load_state", path, f"skip={skipped}")
        if not {"optimizers", "schedulers"} & set(skipped):
            self._require_known_schedulers()
        if isinstance(target, Folder):
            return self._load(target, skipped)
        listing = failing_as(f"Could not list {target.folder}")(
            lambda: target.candidates() if self._world.rank == 0 else []
        )
        faults: list[str] = []
        for name in self._world.exchange_result("load_state", listing)[0]:
            try:
                location = self._load(target.folder / name, skipped)
            except DamageError as error:
                target.damaged.add(name)
                faults.append(str(error))
            else:
                if faults and self._world.rank == 0:
                    warn(f"{' '.join(faults)} The older {name} is loaded instead.")
                return location
        if faults:
            raise DamageError(f"{' '.join(faults)} There is no older one.")
        return None

    @clock.checkpoint.around
    def save_model(self, model: nn.Module, path: object, max_shard_size: object) -> None:
        def check() -> tuple[Folder, int]:
            if not isinstance(model, nn.Module):
                raise PacelineError(f"save_model needs a model, but got {type(model).__name__}.")
            return folder_at(path), kinds.BYTES.read(max_shard_size, "max_shard_size")

        def write() -> None:
            folder, most_bytes = check()
            if self._world.rank == 0:
                with failing_as(f"Could not save the model in {folder}"):
                    named = {modules.plain_name(name): value for name, value in state.items()}
                    synchronize(nested.tensors(named))
                    export.write_model(getattr(model, "_orig_mod", model), named, folder, most_bytes)

        clock.counts["saves"] += 1
        self._world.exchange_result("save_model", lambda: bool(check()))
        state = whole_state(self._run.engine.layout, model, "save_model", keeps=self._world.rank == 0)
        self._world.exchange_result("save_model", write)

    def _require_known_schedulers(self) -> None:
        """Also with no checkpoint yet, so that it shows on the first start. A run that has trained is not resuming."""
        has_trained = any(stepper.updates for stepper in map(stepper_of, self._run.engine.optimizers) if stepper)
        if not has_trained and (faults := self._run.unknown_schedulers()):
            raise PacelineError(
                f"{faults[0]}, so a resumed run would begin its schedule again. Prepare it, or pass "
                "skip=['schedulers'] if the script restores it itself."
            )

    def _load(self, folder: Folder, skip: list[str]) -> str:
        engine = self._run.engine
        is_whole = not (engine.layout.degrees.splits_model or engine.zero)
        needed = "optimizers" if engine.optimizers and "optimizers" not in skip and is_whole else None
        with torch.inference_mode(False), opened(self._world, folder, self._device, needed) as saved:
            restore = Restore(self._run, saved, skip)
            restore.perform(str(folder))
        self._preparer.missed = restore.missed
        clock.counts["loads"] += 1
        self._world.exchange("load_state", None)
        return folder.location

    def _agreed_target(self, call: str, path: object, options: str) -> Folder | Series:
        def resolve() -> Folder | Series:
            if path is not None:
                return folder_at(path)
            if not self._series:
                raise PacelineError(f"{call} needs a path, or an Accelerator with a project_dir.")
            return self._series

        def describe() -> str:
            target = resolve()
            return f"{target if isinstance(target, Folder) else target.folder}, {options}"

        advice = "Pass the same on every process. To agree on a name with the time in it, use accelerator.broadcast."
        require_same(f"the arguments of {call}", self._world.exchange_result(call, describe), advice)
        return resolve()
