"""Names for hardware and engines that Paceline lacks. They import, and say so when they are used."""

from typing import Any, NoReturn

from paceline.config.errors import PacelineError


def refuse(what: str, feature: str) -> NoReturn:
    raise PacelineError(f"{what} needs {feature}, which Paceline does not have. See docs/migrating.md.")


def lacking(name: str, feature: str) -> Any:
    """A class, so that it serves in `isinstance`, as a base and in annotations, as well as being called."""
    return type(name, (), {"__init__": lambda *_, **__: refuse(name, feature), "lacks": feature})
