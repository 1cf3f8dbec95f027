"""Loggers that speak once for a job, or for each process in order."""

import logging
from collections.abc import MutableMapping
from functools import cached_property
from typing import Any

from paceline.config.errors import PacelineError
from paceline.config.placement import read_placement
from paceline.runtime import world


class MultiProcessAdapter(logging.LoggerAdapter[logging.Logger]):
    """Each call also takes `main_process_only=False`, and `in_order=True`, which all processes must then make."""

    @cached_property
    def _warned(self) -> set[str]:
        return set()

    def log(self, level: int, msg: object, *args: object, **kwargs: Any) -> None:
        in_order, job = kwargs.pop("in_order", False), world.current()
        main_only = kwargs.pop("main_process_only", not in_order)
        rank = job.rank if job else read_placement().rank
        kwargs["stacklevel"] = kwargs.get("stacklevel", 1) + 1
        takes_turns = job if in_order and not main_only else None
        for turn in range(takes_turns.size) if takes_turns else [0 if main_only else rank]:
            if turn == rank:
                super().log(level, msg if main_only else f"[process {rank}] {msg}", *args, **kwargs)
            if takes_turns:
                takes_turns.exchange("logging in order", None)

    def process(self, msg: Any, kwargs: MutableMapping[str, Any]) -> tuple[Any, MutableMapping[str, Any]]:
        kwargs["extra"] = {**(self.extra or {}), **(kwargs.get("extra") or {})}
        return msg, kwargs

    def warning_once(self, *args: Any, **kwargs: Any) -> None:
        if (key := repr(args)) not in self._warned:
            self._warned.add(key)
            self.warning(*args, stacklevel=kwargs.pop("stacklevel", 1) + 1, **kwargs)


def get_logger(name: str, log_level: str | int | None = None) -> MultiProcessAdapter:
    """Python's logger of this name, on the main process only."""
    logger = logging.getLogger(name)
    if log_level is not None:
        try:
            logger.setLevel(log_level.strip().upper() if isinstance(log_level, str) else log_level)
        except (TypeError, ValueError):
            raise PacelineError(f"log_level is {log_level!r}, but must be such as 'INFO' or 'DEBUG'.") from None
    return MultiProcessAdapter(logger, {})
