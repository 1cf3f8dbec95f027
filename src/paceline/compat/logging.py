"""Logging on the main process."""

import logging

from paceline.compat._variables import variable
from paceline.tracking import logging as core
from paceline.tracking.logging import MultiProcessAdapter

_LIBRARY = logging.getLogger("accelerate")


def get_logger(name: str, log_level: str | None = None) -> MultiProcessAdapter:
    level = log_level or variable("ACCELERATE_LOG_LEVEL")
    logger = core.get_logger(name, level)
    if level is not None:
        logging.root.setLevel(logger.logger.level)
    return logger


def get_verbosity() -> int:
    return _LIBRARY.getEffectiveLevel()


def set_verbosity(verbosity: int | str) -> None:
    core.get_logger(_LIBRARY.name, verbosity)


def set_verbosity_debug() -> None:
    set_verbosity(logging.DEBUG)


def set_verbosity_info() -> None:
    set_verbosity(logging.INFO)


def set_verbosity_warning() -> None:
    set_verbosity(logging.WARNING)


def set_verbosity_error() -> None:
    set_verbosity(logging.ERROR)
