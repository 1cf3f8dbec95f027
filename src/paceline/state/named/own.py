"""`random_states_<rank>.pkl`: what is one process's own. Each writes it without waiting for the others.

Beside Accelerate's keys it has an entry under the mark of each of its last two saves, so that it fits the folder's
checkpoint whether or not the latest was committed.
"""

import math
import random
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from paceline.checkpoint import codec, foreign
from paceline.checkpoint.storage import LocalFolder
from paceline.config.errors import PacelineError
from paceline.config.sites import warn
from paceline.runtime import generators
from paceline.state.named import windows
from paceline.state.named.members import Members

_KEY = "paceline"


def name_of(rank: int) -> str:
    return f"random_states_{rank}.pkl"


def write(run: Members, mark: str, folder: LocalFolder) -> None:
    engine, device, name = run.engine, run.engine.layout.device, name_of(run.engine.world.rank)
    position = 0 if engine.window.is_closing else engine.window.position
    if engine.zero and engine.zero.has_gradients:
        raise PacelineError("With DeepSpeed, save_state must come where sync_gradients is true.")
    encoder = codec.Encoder()
    entry = {
        "random": generators.snapshot(engine.world.streams.device),
        "seed": torch.initial_seed(),
        "loaders": [loader.state_dict() for loader in run.loaders],
        "trackers": run.trackers_state(),
        "layout": list(engine.layout.degrees),
        "position": position,
        "gradients": (gradients := engine.pending_gradients()),
        "cuts": windows.cuts_of(engine.gradients.parameters, gradients),
    }
    entries: dict[str, Any] = {}
    with suppress(PacelineError, KeyError):
        entries = dict(list(_read(folder, name)[_KEY].items())[-1:])
    content = {
        "step": position,
        "random_state": random.getstate(),
        "numpy_random_seed": np.random.get_state(),
        "torch_manual_seed": torch.get_rng_state(),
        _KEY: entries | {mark: (encoder.encode(entry, "own"), encoder.tensors)},
    }
    if device.type != "cpu":
        module = torch.get_device_module(device)
        content[f"torch_{device.type}_manual_seed"] = list(map(module.get_rng_state, range(module.device_count())))
    torch.save(content, folder.path / (staged := f"{name}.new"))
    folder.replace(staged, name)


def read(run: Members, mark: str | None, folder: LocalFolder) -> dict[str, Any]:
    """This process's entry, or what it can use of the main one's. Without a mark, the files are Accelerate's own."""
    engine = run.engine
    own, main = (_entry(run, mark, folder, rank) for rank in (engine.world.rank, 0))
    assert main is not None
    # Processes that had one seed had one state. One with a seed of its own must keep drawing differently.
    entry = own or main | ({} if main["seed"] == torch.initial_seed() else {"random": None})
    if not main["position"] or main["layout"] is None:
        return entry
    if own and own["layout"] == list(engine.layout.degrees) and not engine.zero:
        return entry
    savers = filter(None, (_entry(run, mark, folder, rank) for rank in range(math.prod(main["layout"]))))
    gradients = None if engine.zero else windows.mean_of(savers, engine.gradients.parameters)
    if gradients is None and engine.world.rank == 0:
        warn("This layout cannot take the checkpoint's unfinished window, which is dropped.")
    return entry | {"gradients": gradients or {}}


def restore(run: Members, entry: dict[str, Any]) -> None:
    engine = run.engine
    if entry["random"]:
        generators.restore(entry["random"], engine.world.streams.device)
    for loader, state in zip(run.loaders, entry["loaders"], strict=False):
        loader.restore(state)
    if run.trackers and entry["trackers"]:
        run.trackers.load_state_dict(entry["trackers"])
    # Accelerate's own count of micro-batches runs on past a window's end.
    if position := entry["position"] if entry["gradients"] else entry["position"] % engine.window.steps:
        engine.resume_window(position, entry["gradients"])


def _entry(run: Members, mark: str | None, folder: LocalFolder, rank: int) -> dict[str, Any] | None:
    if not (folder.path / name_of(rank)).exists():
        return None
    content = _read(folder, name_of(rank))
    entries = content.get(_KEY, {})
    if mark is None and not entries:
        random = foreign.generators_in(content, run.engine.layout.device)
        blank: dict[str, Any] = {"seed": None, "loaders": [], "layout": None, "gradients": {}, "trackers": None}
        return blank | {"random": random, "position": content.get("step", 0)}
    if (found := entries.get(mark or list(entries)[-1])) is None:
        return None
    tree, tensors = found
    return codec.decode(tree, lambda node: tensors[node["name"]])  # type: ignore[no-any-return]


def _read(folder: LocalFolder, name: str) -> Any:
    return foreign.read_file(folder, Path(folder.path, name))
