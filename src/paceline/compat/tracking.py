"""`accelerate.tracking`. The trackers are Paceline's own."""

import os
from typing import Any

from paceline.compat.utils.dataclasses import LoggerType
from paceline.config.errors import PacelineError
from paceline.tracking.trackers import catalog
from paceline.tracking.trackers.clients.aim import AimTracker
from paceline.tracking.trackers.clients.clearml import ClearMLTracker
from paceline.tracking.trackers.clients.comet import CometMLTracker
from paceline.tracking.trackers.clients.dvclive import DVCLiveTracker
from paceline.tracking.trackers.clients.mlflow import MLflowTracker
from paceline.tracking.trackers.clients.swanlab import SwanLabTracker
from paceline.tracking.trackers.clients.tensorboard import TensorBoardTracker
from paceline.tracking.trackers.clients.trackio import TrackioTracker
from paceline.tracking.trackers.clients.wandb import WandBTracker
from paceline.tracking.trackers.protocol import GeneralTracker, on_main_process

__all__ = [
    "LOGGER_TYPE_TO_CLASS",
    "AimTracker",
    "ClearMLTracker",
    "CometMLTracker",
    "DVCLiveTracker",
    "GeneralTracker",
    "LoggerType",
    "MLflowTracker",
    "SwanLabTracker",
    "TensorBoardTracker",
    "TrackioTracker",
    "WandBTracker",
    "filter_trackers",
    "get_available_trackers",
    "on_main_process",
    "register_tracker_class",
]

LOGGER_TYPE_TO_CLASS = catalog.CLASSES


def get_available_trackers() -> list[LoggerType]:
    return list(map(LoggerType, catalog.installed_clients()))


def register_tracker_class(tracker_class: type[GeneralTracker]) -> None:
    """Let `log_with` take the class's name. It is then made as `tracker_class(project_name[, folder], **kwargs)`."""
    if not isinstance(tracker_class, type) or not issubclass(tracker_class, GeneralTracker):
        raise ValueError(f"Only a subclass of GeneralTracker can be registered, and {tracker_class!r} is not one.")
    if not isinstance(getattr(tracker_class, "name", None), str) or tracker_class.name in ("", "all"):
        raise ValueError(f"{tracker_class.__name__} needs a `name` of its own, as a class attribute.")
    catalog.CLASSES[tracker_class.name] = tracker_class


def filter_trackers(log_with: Any, logging_dir: str | os.PathLike[str] | None = None) -> list[Any]:
    """The entries of `log_with`, without repeats and without the clients that are not installed."""
    kept: list[Any] = []
    try:
        for name, choice in catalog.read_choices(log_with).items():
            if not isinstance(choice, type):
                kept.append(choice)
            elif catalog.is_installed(name):
                catalog.require_usable(choice, catalog.read_folder(logging_dir))
                kept.append(LoggerType(name) if name in catalog.CLIENTS else name)
    except PacelineError as error:
        raise ValueError(str(error)) from None
    return kept
