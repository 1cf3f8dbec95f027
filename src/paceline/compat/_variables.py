"""Accelerate's environment variables, as defaults for what a script leaves unsaid."""

from typing import Any

from paceline.config import kinds
from paceline.config.environment import read_variable


def variable(name: str, default: Any = None, kind: kinds.Kind | None = None) -> Any:
    if (text := read_variable(name)) is None:
        return default
    return kind.read(text, f"The environment variable {name}") if kind else text


def switch(name: str, default: Any = False) -> Any:
    return variable(name, default, kinds.SWITCH)


def fill(settings: object, prefix: str, **defaults: Any) -> None:
    """Give each attribute that is None its variable's value, or else its default."""
    for name, default in defaults.items():
        if getattr(settings, name) is None:
            kind = {bool: kinds.SWITCH, int: kinds.INDEX}.get(type(default))
            setattr(settings, name, variable(prefix + name.upper(), default, kind))
