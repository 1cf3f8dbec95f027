"""Where the script is in gradient accumulation."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from paceline.config.errors import PacelineError
from paceline.config.settings import Config
from paceline.data.loops import Loop, Loops
from paceline.training.ledger import Ledger


class Window:
    def __init__(self, config: Config, ledger: Ledger, loops: Loops) -> None:
        self.steps = config.gradient_accumulation_steps
        self.ends_early: Callable[[], bool] = loops.take_last_batch
        """Asked as each micro-batch begins."""
        self.is_closing = True
        """Whether the optimizers step after this micro-batch."""
        self.position = 0
        """How many micro-batches the window has had, this one included."""
        self.loops: list[Loop] = []
        """The loops that this micro-batch is part of."""
        self.stepped: set[int] = set()
        self._ledger, self._loops = ledger, loops
        self._is_required = not config.conventions.averages
        self.calls = 0
        self.is_inside = False

    @property
    def has_several(self) -> bool:
        return self.position > 1 or not self.is_closing

    def next_call(self) -> int:
        """The number of this backward within its micro-batch."""
        if self.steps > 1 and self.position == 0 and self._is_required:
            raise PacelineError(
                f"gradient_accumulation_steps is {self.steps}, but backward was called outside accumulate. "
                "Put the body of the loop under `with accelerator.accumulate(model):`."
            )
        self.calls += 1
        return self.calls - 1

    @contextmanager
    def micro_batch(self) -> Iterator[None]:
        if self.is_inside:  # one `accumulate` for each of several models
            yield
            return
        if self.is_closing:
            self._ledger.reset()
            self.position = 0
        self.position += 1
        self.is_closing = self.ends_early() or self.position >= self.steps
        self.loops = self._loops.running()
        self.calls, self.is_inside = 0, True
        self.stepped.clear()
        try:
            yield
        finally:
            self.is_inside = False
        if self.has_several:
            self._ledger.notice_changes()
            # What a parameter gained after its optimizer's step is not the step's, and stays droppable.
            self._ledger.hold(but=self.stepped)
            if self.is_closing:
                self._ledger.merge_forgotten()
