"""A progress bar on one process of each machine."""

from importlib import import_module
from typing import Any

from paceline.config.placement import read_placement


def tqdm(*args: Any, main_process_only: bool = True, **kwargs: Any) -> Any:
    if main_process_only and read_placement().local_rank:
        kwargs["disable"] = True
    return import_module("tqdm.auto").tqdm(*args, **kwargs)
