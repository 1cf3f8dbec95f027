"""What a tracker is."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, cast

import torch.distributed as dist

from paceline.config.placement import read_placement

Method = TypeVar("Method", bound=Callable[..., Any])


class GeneralTracker:
    """A base for trackers. Any other object with a `name` and a `log` will do as well."""

    name: str
    requires_logging_directory: bool
    main_process_only = True

    def __init__(self, _blank: bool = False) -> None:
        missing = [name for name in ("name", "requires_logging_directory", "tracker") if name not in dir(self)]
        if missing and not _blank:
            raise NotImplementedError(f"{type(self).__name__} must define {', '.join(missing)}.")

    def start(self) -> None:
        """Called by `init_trackers`. The constructor runs on every process, so it should write nothing."""

    def store_init_configuration(self, values: Mapping[str, Any]) -> None:
        """Record the run's settings."""

    def log(self, values: Mapping[str, Any], step: int | None = None, **kwargs: Any) -> None:
        """Record the values of a step."""

    def finish(self) -> None:
        """Called by `end_training`."""


class Idle:
    """Stands for a tracker or its client where nothing is to be written. It accepts everything."""

    def __getattr__(self, name: str) -> "Idle":
        if name.startswith("__"):  # or copy, pickle and NumPy would take it for one of their hooks
            raise AttributeError(name)
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> "Idle":
        return self

    def __setitem__(self, key: Any, value: Any) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        pass

    def __iter__(self) -> Any:
        return iter(())

    __getitem__ = __enter__ = __call__


def is_main_process() -> bool:
    return (dist.get_rank() if dist.is_initialized() else read_placement().rank) == 0


def on_main_process(function: Method) -> Method:
    """Make a tracker's method do nothing on the other processes, unless its `main_process_only` is false."""

    @functools.wraps(function)
    def guarded(self: Any, *args: Any, **kwargs: Any) -> Any:
        if getattr(self, "main_process_only", False) and not is_main_process():
            return None
        return function(self, *args, **kwargs)

    return cast(Method, guarded)
