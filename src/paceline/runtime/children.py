"""Processes that `multiprocessing` starts without a fork of this one, as it does loader workers since Python 3.14."""

import multiprocessing
import os
import threading
from collections.abc import Callable
from multiprocessing.process import BaseProcess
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


def end_with_parent() -> None:
    """torch's worker watches the process that forked it, and a fork server waits for its workers."""
    parent = multiprocessing.parent_process()
    if parent is not None and parent.pid != os.getppid():
        threading.Thread(target=_end_after, args=[parent], name="paceline-parent", daemon=True).start()


def _end_after(process: BaseProcess) -> None:
    process.join()
    os._exit(0)


def require_not_starting() -> None:
    """One would join the job under its parent's rank, and wait for ever."""
    if internals.is_importing_parents_script():
        raise PacelineError(
            "A loader worker has imported the script, which made an Accelerator again. Put the script's work under "
            "`if __name__ == '__main__':`, or pass multiprocessing_context='fork' to the DataLoader."
        )
