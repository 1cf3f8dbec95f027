"""What a script can ask and do about its place among the processes."""

import builtins
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from paceline.runtime.world import World


class Processes:
    process_index: int
    """This process's place in the job, from 0."""
    local_process_index: int
    """Its place among the processes of its machine, from 0."""
    num_processes: int
    """How many processes the job has, on all machines together."""
    _world: World
    _is_triggered = False

    def _take_place(self, world: World) -> None:
        self._world = world
        self.process_index, self.num_processes = world.rank, world.size
        self.local_process_index = world.placement.local_rank

    @property
    def is_main_process(self) -> bool:
        """Whether this is process 0 of the job."""
        return self.process_index == 0

    @property
    def is_local_main_process(self) -> bool:
        """Whether this is the first process of its machine."""
        return self.local_process_index == 0

    @property
    def is_last_process(self) -> bool:
        """Whether this process has the highest `process_index`."""
        return self.process_index == self.num_processes - 1

    def print(self, *args: Any, **kwargs: Any) -> None:
        """`print`, once on each machine."""
        if self.is_local_main_process:
            builtins.print(*args, **kwargs)

    def wait_for_everyone(self) -> None:
        """Wait until every process has made this call."""
        self._world.exchange("wait_for_everyone", None)

    def main_process_first(self) -> AbstractContextManager[None]:
        """The main process runs the block, such as a download, before the others do."""
        return self._first(self.is_main_process)

    def local_main_process_first(self) -> AbstractContextManager[None]:
        """The first process of each machine runs the block before the others do."""
        return self._first(self.is_local_main_process)

    def set_trigger(self) -> None:
        """Make the next `check_trigger` true on every process."""
        self._is_triggered = True

    def check_trigger(self) -> bool:
        """Whether any process has called `set_trigger` since the last check. All must make this call."""
        triggered, self._is_triggered = self._is_triggered, False
        return any(self._world.exchange("check_trigger", triggered))

    @contextmanager
    def _first(self, goes_first: bool) -> Iterator[None]:
        if not goes_first:
            self._world.exchange("main_process_first", None)
        yield
        if goes_first:
            self._world.exchange("main_process_first", None)
