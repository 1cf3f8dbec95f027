"""What the built-in trackers share: opening a run late, and opening the same run again."""

import importlib
import inspect
import sys
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar

from paceline.config.errors import PacelineError, suggest
from paceline.tracking.trackers.protocol import GeneralTracker, Idle, is_main_process, on_main_process
from paceline.tracking.trackers.reporting import describe, report
from paceline.tracking.trackers.shielding import shielded
from paceline.tracking.trackers.values import flatten

_imported_here: set[str] = set()


class Adapter(GeneralTracker, ABC):
    """The run is opened at its first use, because a `load_state` after `start` may still name the one to continue."""

    requires_logging_directory = False
    package: ClassVar[str] = ""
    """The client, as pip and `import` call it. A subclass may have another `name`."""
    has_current_run: ClassVar[bool] = False
    """Whether the client's own functions, such as `wandb.watch`, act on the run that is open."""
    url_schemes: ClassVar[tuple[str, ...] | None] = ()
    """The kinds of URL that may be its folder. None for all."""

    def __init__(self, run_name: str | None, **kwargs: Any) -> None:
        self.run_name, self.init_kwargs = run_name, kwargs
        self._config: dict[str, Any] = {}
        self._run: Any = None
        self._run_id: str | None = None
        self._highest_step = -1
        self._is_finished = False
        self._said: set[str] = set()

    @abstractmethod
    def _open(self, run_id: str | None) -> tuple[Any, str]:
        """The client's run and its id: a new one, or the one with this id."""

    @abstractmethod
    def _store(self, config: dict[str, Any]) -> None: ...

    @abstractmethod
    def _write(self, values: Mapping[str, Any], step: int, **kwargs: Any) -> None: ...

    @abstractmethod
    def _close(self) -> None: ...

    def _flush(self) -> None:
        """Most clients send their values by themselves, also at exit."""

    def fail(self, error: BaseException) -> None:
        """The script has crashed with the run open. Most clients see that for themselves."""

    def _abandon(self) -> None:
        """Leave a run that was opened before `load_state` named another."""
        self._close()

    def _check(self) -> None:
        """Raise for what can be known to be wrong without opening the run."""

    @property
    def client(self) -> Any:
        return importlib.import_module(self.package)

    @property
    def tracker(self) -> Any:
        """The client's own object for the run."""
        self.open()
        return Idle() if self._run is None else self._run

    @tracker.setter
    def tracker(self, run: Any) -> None:
        self._run = run

    @property
    def is_open(self) -> bool:
        return self._run is not None and not self._is_finished

    @on_main_process
    def start(self) -> None:
        if self._is_finished:
            self._run, self._run_id, self._highest_step, self._is_finished = None, None, -1, False
        is_in_script = self.package in sys.modules and self.package not in _imported_here
        if not is_in_script:
            _imported_here.add(self.package)
        with shielded():
            self._check()
        if is_in_script and self.has_current_run:  # the script's next line may need the run
            self.open()

    def open(self) -> None:
        if self._run is None and is_main_process():
            with shielded():
                self._continue_or_begin()
                if self._config:
                    self._store(dict(self._config))

    def _continue_or_begin(self) -> None:
        try:
            self._run, self._run_id = self._open(self._run_id)
        except Exception as error:
            if self._run_id is None:
                raise
            lost, (self._run, self._run_id) = self._run_id, self._open(None)
            report(f"The {self.name} tracker cannot continue run {lost}, so it began another. {describe(error)}.")

    @on_main_process
    def store_init_configuration(self, values: Mapping[str, Any]) -> None:
        self._config.update(values)
        if self._run is not None:
            self._store(dict(values))

    @on_main_process
    def log(self, values: Mapping[str, Any], step: int | None = None, **kwargs: Any) -> None:
        self.open()
        self._write(values, self._advance(step), **kwargs)

    def flush(self) -> None:
        if self.is_open:
            self._flush()

    @on_main_process
    def finish(self) -> None:
        if not self._is_finished:
            self.open()  # a run that logged nothing still has its settings
            self._is_finished = True
            with shielded():
                self._close()

    def state_dict(self) -> dict[str, Any]:
        """It opens no run, since it may be read just before `load_state_dict`, to undo that."""
        return {"run": self._run_id, "step": self._highest_step}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        is_open = self.is_open
        if is_open and state["run"] in (None, self._run_id):
            # One of this run's own checkpoints: its best, or its latest where the script has named the run.
            self._advance(state["step"])
            return
        try:
            if is_open:
                with shielded():
                    self._abandon()
        finally:
            self._run, self._run_id, self._highest_step, self._is_finished = None, state["run"], state["step"], False
        if is_open and self.has_current_run:
            self.open()

    def _advance(self, step: int | None) -> int:
        """The step to write at. Without one, it is the one after the highest."""
        if step is None:
            step = self._highest_step + 1
        if step > self._highest_step:
            self._highest_step = step
        return step

    def _media_step(self, step: int | None) -> int:
        """Without a step, an image or a table belongs to the latest one."""
        return max(self._highest_step, 0) if step is None else step

    def _scalars(self, values: Mapping[str, Any], kinds: Any = int | float | str) -> Iterator[tuple[str, Any]]:
        """The flattened values that are of these kinds. The user is told of any other, once."""
        for name, value in flatten(values):
            if isinstance(value, kinds):
                yield name, int(value) if isinstance(value, bool) else value
            elif value is not None:
                self._say_once(f"leaves out {name!r}, since it cannot hold a {type(value).__name__}")

    def _say_once(self, deed: str) -> None:
        if deed not in self._said:
            self._said.add(deed)
            report(f"The {self.name} tracker {deed}.")

    def _require_accepted(self, function: Callable[..., Any]) -> None:
        parameters = inspect.signature(function).parameters
        if not any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
            for option in sorted(self.init_kwargs.keys() - parameters.keys()):
                raise PacelineError(f"{self.name} has no option {option!r}.{suggest(option, parameters)}")


def new_id() -> str:
    """For a client that has no ids. It draws from no generator that the script may have seeded."""
    return uuid.uuid4().hex
