"""The drop-in's `save_state`. Scripts call it on all processes or on the main one alone, so that never waits."""

import json
import secrets
import shutil
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any

from paceline.checkpoint import disk, foreign, publishing
from paceline.checkpoint.publishing import Files, Publication
from paceline.checkpoint.series import Series, holds_checkpoint
from paceline.checkpoint.storage import LocalFolder, failing_as
from paceline.config import internals
from paceline.config.errors import PacelineError, PeerLostError
from paceline.runtime.world import World
from paceline.state import modules
from paceline.state.named import own
from paceline.state.named.members import Members, by_name, write_file, write_spread

ZERO_TAG = "pytorch_model"


@dataclass(frozen=True)
class Options:
    hooks: list[Callable[[list[Any], str], None]]
    """Each gets the models' states, of which it may remove some, and the folder."""
    safe_serialization: bool
    in_shards: bool
    on_each_machine: bool
    scaler: dict[str, Any] | None


class Notices:
    """What the process that writes a checkpoint tells any others that are saving too."""

    def __init__(self, world: World) -> None:
        self._world, self._counts = world, Counter[str]()
        self.job = world.exchange("Accelerator()", secrets.token_hex(8))[0]
        self.machines_first = world.machines_first("Accelerator()")

    def begin(self, topic: str) -> str:
        self._counts[topic] += 1
        return f"paceline/{self.job}/{topic}/{self._counts[topic]}"

    def tell(self, key: str, **notice: str) -> None:
        if self._world.size > 1:
            internals.default_store().set(key, json.dumps(notice))

    def hear(self, key: str) -> dict[str, str]:
        try:
            notice: dict[str, str] = json.loads(internals.default_store().get(key))
        except RuntimeError as error:
            raise PeerLostError("save_state waited in vain for the main process, which must call it too.") from error
        if "error" in notice:
            raise PacelineError(notice["error"])
        return notice


def save(run: Members, notices: Notices, target: LocalFolder | Series, least: int, options: Options) -> LocalFolder:
    """In a series, the checkpoint's number is at `least` that."""
    engine, world = run.engine, run.engine.world
    writer = notices.machines_first if options.on_each_machine and not run.is_spread else 0
    moment = f"{engine.sums}.{engine.window.position}"
    key = notices.begin(f"{writer}/{moment}/{target.folder if isinstance(target, Series) else target}")
    mark = f"{notices.job}.{moment}"
    run.team.exchange("save_state", None)
    if world.rank != writer:
        begun = notices.hear(f"{key}/begun")
        folder = target if isinstance(target, LocalFolder) else LocalFolder(target.folder.path / begun["name"])  # type: ignore[attr-defined]
        with failing_as(f"Could not save a checkpoint in {folder}"):
            folder.make()
            own.write(run, mark, folder)
        _write(run, _through_hooks(run, folder, options), folder / begun["data"], options, is_writer=False)
        notices.hear(f"{key}/ended")
        return folder
    with _telling_failure(notices, key), ExitStack() as stack:
        folder = _next_in(target, least) if isinstance(target, Series) else target
        publication = _begin(folder, stack)
        with publication.open_to_hooks() if options.hooks else nullcontext():
            notices.tell(f"{key}/begun", name=folder.path.name, data=publication.data.path.name)
            states = _through_hooks(run, folder, options)
        with failing_as(f"Could not save a checkpoint in {folder}"):
            own.write(run, mark, publication.data)
            publication.finish(_write(run, states, publication.data, options, is_writer=True), {"mark": mark})
    for name in target.surplus(holds_checkpoint) if isinstance(target, Series) else ():
        shutil.rmtree(folder.path.with_name(name), ignore_errors=True)
    notices.tell(f"{key}/ended")
    return folder


def _next_in(series: Series, least: int) -> Any:
    return series.folder / f"checkpoint_{max(series.number_of(series.next_name()), least)}"


def _begin(folder: LocalFolder, stack: ExitStack) -> Publication:
    def abandon(kind: object, *_: object) -> None:
        with suppress(Exception):  # the first failure is the one to report
            if kind:
                publication.abandon()

    with failing_as(f"Could not save a checkpoint in {folder}"):
        folder.make()
        stack.enter_context(disk.locked(folder.path, is_exclusive=True))
        publication = Publication(folder)
        stack.push(abandon)
        publication.begin()
    return publication


@contextmanager
def _telling_failure(notices: Notices, key: str) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        for step in ("begun", "ended"):
            notices.tell(f"{key}/{step}", error=f"On the main process: {error}")
        raise


def _through_hooks(run: Members, folder: LocalFolder, options: Options) -> list[Any]:
    states = [] if run.engine.zero else list(map(modules.weights_of, run.models))
    kept = [] if run.is_spread else states  # hooks that save a spread model gather it themselves
    for hook in options.hooks:
        hook(kept, folder.location)
    return states


def _write(run: Members, states: list[Any], data: LocalFolder, options: Options, is_writer: bool) -> Files:
    if run.engine.zero:
        run.own_format().save(data.path / ZERO_TAG, blocking=True)
    elif run.is_spread:
        for number, state in enumerate(states):
            name = foreign.model_names(number)[-1 if options.in_shards else -2]
            write_spread(run.team, "model", state, data.path / name, is_writer)
        for number, optimizer in enumerate(run.optimizers):
            name = foreign.optimizer_names(number)[options.in_shards]
            write_spread(run.team, "optimizer", by_name(optimizer, run.models), data.path / name, is_writer)
    for name, state in _small_and_whole(run, states, options) if is_writer else ():
        write_file(state, data.path / name)
    if not (is_writer or run.is_spread):
        return {}
    # Each process hashes a part of the shards, if it can see them.
    names = run.team.exchange("save_state", publishing.names_in(data.path))[0]
    sharers = run.team.size if options.in_shards or run.engine.zero else 1
    sealed = publishing.seal(data, names[run.team.rank :: sharers] if run.team.rank < sharers else ())
    return {name: file for files in run.team.exchange("save_state", sealed) for name, file in files.items()}


def _small_and_whole(run: Members, states: list[Any], options: Options) -> Iterator[tuple[str, Any]]:
    for number, state in enumerate([] if run.is_spread else states):
        yield foreign.model_names(number)[not options.safe_serialization], state
    for number, optimizer in enumerate([] if run.is_spread else run.optimizers):
        yield foreign.optimizer_names(number)[0], optimizer.state_dict()
    for number, scheduler in enumerate(run.schedulers):
        yield foreign.numbered("scheduler", number, ".bin"), scheduler.state_dict()
    for number, loader in enumerate(run.loaders):
        if loader.resumes_itself:
            yield foreign.numbered("dl_state_dict", number, ".bin"), loader.state_dict()
    for number, each in enumerate(run.objects):
        yield f"custom_checkpoint_{number}.pkl", each.state_dict()
    if options.scaler:
        yield "scaler.pt", options.scaler
