"""Processes that `multiprocessing` starts without a fork of this one, as it does loader workers since Python 3.14."""

from collections.abc import Callable
from typing import Any, NamedTuple

from paceline.config import internals
from paceline.config.errors import PacelineError


class _Call(NamedTuple):
    function: Callable[..., object]
    arguments: tuple[Any, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return self.function, self.arguments


def call_in_each(name: str, function: Callable[..., object], *arguments: Any) -> None:
    """As each later one starts. `os.register_at_fork` does not reach them."""
    internals.handed_to_children()[f"paceline {name}"] = _Call(function, arguments)


def stop_calling(name: str) -> None:
    internals.handed_to_children().pop(f"paceline {name}", None)


def require_not_starting() -> None:
    """One would join the job under its parent's rank, and wait for ever."""
    if internals.is_importing_parents_script():
        raise PacelineError(
            "A loader worker has imported the script, which made an Accelerator again. Put the script's work under "
            "`if __name__ == '__main__':`, or pass multiprocessing_context='fork' to the DataLoader."
        )
