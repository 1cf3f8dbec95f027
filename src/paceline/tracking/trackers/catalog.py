"""The trackers that have a name, and what `log_with` asks for."""

import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from paceline.config.errors import PacelineError, suggest
from paceline.tracking.trackers.adapter import Adapter
from paceline.tracking.trackers.clients.aim import AimTracker
from paceline.tracking.trackers.clients.clearml import ClearMLTracker
from paceline.tracking.trackers.clients.comet import CometMLTracker
from paceline.tracking.trackers.clients.dvclive import DVCLiveTracker
from paceline.tracking.trackers.clients.mlflow import MLflowTracker
from paceline.tracking.trackers.clients.swanlab import SwanLabTracker
from paceline.tracking.trackers.clients.tensorboard import TensorBoardTracker
from paceline.tracking.trackers.clients.trackio import TrackioTracker
from paceline.tracking.trackers.clients.wandb import WandBTracker
from paceline.tracking.trackers.jsonl import JsonLinesTracker

_ADAPTERS = (
    TensorBoardTracker,
    WandBTracker,
    MLflowTracker,
    TrackioTracker,
    CometMLTracker,
    AimTracker,
    ClearMLTracker,
    DVCLiveTracker,
    SwanLabTracker,
)
CLIENTS: dict[str, Any] = {each.name: each for each in _ADAPTERS}
CLASSES: dict[str, Any] = {JsonLinesTracker.name: JsonLinesTracker, **CLIENTS}
"""Also those that the user has registered."""


def is_installed(name: str) -> bool:
    if name not in CLIENTS or CLASSES[name] is not CLIENTS[name]:
        return True
    if name in sys.modules:
        return getattr(sys.modules[name], "__file__", None) is not None
    # The folder that a client writes, such as ./wandb, is found too, but has no origin.
    return (spec := find_spec(name)) is not None and spec.origin is not None


def installed_clients() -> list[str]:
    return list(filter(is_installed, CLIENTS))


def read_choices(log_with: Any) -> dict[str, Any]:
    """Each tracker by its name: its class, or the object that was given."""
    entries = [] if log_with is None else log_with if isinstance(log_with, list | tuple) else [log_with]
    chosen: dict[str, Any] = {}
    for entry in entries:
        if not isinstance(name := getattr(entry, "value", entry) if isinstance(entry, str) else None, str):
            _require_tracker(entry)
            taken = chosen.get(entry.name, entry) is not entry
            chosen[f"{entry.name} {len(chosen) + 1}" if taken else entry.name] = entry
        elif name == "all" or name in CLASSES:
            for each in installed_clients() if name == "all" else [name]:
                chosen.setdefault(each, CLASSES[each])
        else:
            raise PacelineError(
                f"There is no tracker named {name!r}.{suggest(name, CLASSES)} The names are {', '.join(CLASSES)}."
            )
    return chosen


def _require_tracker(entry: Any) -> None:
    if isinstance(entry, type):
        raise PacelineError(f"log_with has the class {entry.__name__}. Give an object of it.")
    if not isinstance(getattr(entry, "name", None), str) or not callable(getattr(entry, "log", None)):
        raise PacelineError(f"log_with takes names, and objects with a `name` and a `log` method, but got {entry!r}.")


def read_folder(folder: Any) -> str | None:
    """A URL, or a path that stays right if the script changes its working folder."""
    if folder is None or "://" in (path := str(folder).removeprefix("file://")):
        return None if folder is None else str(folder)
    return str(Path(path).expanduser().absolute())


def needs_folder(tracker_class: type) -> bool:
    return bool(getattr(tracker_class, "requires_logging_directory", False))


def require_usable(choice: Any, folder: str | None) -> None:
    name = choice.name
    if isinstance(choice, type | Adapter) and not is_installed(name):
        raise PacelineError(f"The {name} tracker needs its client. Run: pip install {CLIENTS[name].package}")
    if not isinstance(choice, type) or not needs_folder(choice):
        return
    if folder is None:
        raise PacelineError(f"The {name} tracker needs a folder to write in. Pass project_dir to Accelerator.")
    scheme, is_url, _ = folder.partition("://")
    if is_url and (schemes := getattr(choice, "url_schemes", None)) is not None and scheme not in schemes:
        raise PacelineError(f"The {name} tracker cannot write to a {scheme}:// folder. Use a local project_dir.")
