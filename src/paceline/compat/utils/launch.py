"""For scripts that start their own processes with `torch.multiprocessing`."""

from collections.abc import Callable
from typing import Any

from paceline.config import environment


class PrepareForLaunch:
    """Called with a process's index and then the function's arguments. WORLD_SIZE and the address must be set."""

    def __init__(self, launcher: Callable[..., Any], distributed_type: Any = "NO", debug: bool = False) -> None:
        self.launcher, self.distributed_type, self.debug = launcher, distributed_type, debug

    def __call__(self, index: int, *args: Any) -> None:
        first = environment.read_number("NODE_RANK", 0) * environment.read_number("NPROC", 1)
        environment.update(environment.for_process(first + index, index))
        self.launcher(*args)
