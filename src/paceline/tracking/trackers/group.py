"""The trackers of one `Accelerator`. Nothing here is collective."""

import threading
import time
from collections import deque
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import torch

from paceline.config.errors import PacelineError, suggest
from paceline.runtime.exiting import before_exit, last_error
from paceline.tracking.trackers import catalog
from paceline.tracking.trackers.adapter import Adapter
from paceline.tracking.trackers.jsonl import JsonLinesTracker
from paceline.tracking.trackers.protocol import Idle
from paceline.tracking.trackers.reporting import Guarded, describe, report
from paceline.tracking.trackers.values import capture, read_config, read_step, settle

Options = Mapping[str, Mapping[str, Any]]
"""Keyword arguments for each tracker, by its name."""

_NONE: dict[str, Any] = {}
_WRITING = threading.RLock()  # not an attribute, which would keep an Accelerator from being pickled


class _Entry(NamedTuple):
    """A call to `log` that waits for a device, or for an earlier call that does."""

    values: dict[str, Any]
    copies: list[torch.Event]
    step: int | None
    options: Options
    time: float


class Trackers:
    def __init__(self, log_with: Any, folder: str | None, is_main: bool) -> None:
        self._choices = catalog.read_choices(log_with)
        self._folder, self._is_main = catalog.read_folder(folder), is_main
        for choice in self._choices.values():
            catalog.require_usable(choice, self._folder)
        self.names: list[str] = [choice.name for choice in self._choices.values()]
        self._project: str | None = None
        self._started: list[Guarded] = []
        self._waiting: deque[_Entry] = deque()
        self._to_continue: dict[str, Any] = {}
        self._ended: dict[str, Any] = {}
        self._has_said_idle = self._has_waited = False

    @property
    def running(self) -> list[Any]:
        self._write_waiting(is_patient=True)  # so that what the caller writes comes after it
        return [each.tracker for each in self._started]

    def start(self, project_name: str, config: Any = None, init_kwargs: Options | None = None) -> None:
        if not isinstance(project_name, str) or not project_name.strip():
            raise PacelineError(f"The project's name must be a text that is not empty, but it is {project_name!r}.")
        settings = None if config is None else read_config(config)
        options = self._read_options(init_kwargs, "init_kwargs")
        if not self._is_main or not self._choices:
            return
        self.finish()
        self._project = project_name
        states = self._states_in(self._to_continue)
        for name, choice in self._choices.items():
            try:
                tracker = self._make(choice, options.get(choice.name, _NONE))
                _begin(tracker, states.get(name), settings)
            except Exception as error:
                self._started = []
                if isinstance(error, PacelineError):
                    raise
                raise PacelineError(f"The {name} tracker cannot start. {describe(error)}.") from error
            self._started.append(Guarded(name, tracker))
        self._to_continue = {}
        self._has_waited = False
        before_exit(partial(self._at_exit, last_error()))  # ahead of the clients' exit handlers

    def log(self, values: Mapping[str, Any], step: Any = None, log_kwargs: Options | None = None) -> None:
        if type(values) is not dict and not isinstance(values, Mapping):
            raise PacelineError(f"log takes a dict such as {{'loss': loss}}, but got a {type(values).__name__}.")
        if step is not None and type(step) is not int:
            step = read_step(step)
        options = _NONE if log_kwargs is None else self._read_options(log_kwargs, "log_kwargs")
        if not self._started:
            self._say_idle("log")
            return
        values, copies = capture(values)
        with _WRITING:
            if not copies and not self._waiting:
                self._write(values, step, options)
                return
            if not self._has_waited:
                self._has_waited = True
                self.open()  # it may be too late for that at exit
                before_exit(self.flush)  # again, since Comet's exit handler is now ahead of the first
            options = {name: dict(each) for name, each in options.items()}
            self._waiting.append(_Entry(values, copies, step, options, time.time()))
            self._write_waiting(is_patient=False)

    def get(self, name: str, unwrap: bool = False) -> Any:
        name = getattr(name, "value", name)
        if self.names and name not in self.names:
            raise PacelineError(f"{name!r} is not in log_with, which has {', '.join(self.names)}.")
        self._write_waiting(is_patient=True)
        for each in self._started:
            if (tracker := each.tracker).name != name:
                continue
            if unwrap and isinstance(tracker, Adapter):
                each.open()
                return tracker.tracker if tracker.is_open else Idle()
            return getattr(tracker, "tracker", tracker) if unwrap else tracker
        self._say_idle("get_tracker")
        return Idle()

    def open(self) -> None:
        """Open the runs that still wait for their first use, so that a checkpoint can name them."""
        for each in self._started:
            if isinstance(each.tracker, Adapter):
                each.open()

    def flush(self) -> None:
        self._write_waiting(is_patient=True)
        for each in self._started:
            each.call("flush")

    def finish(self) -> None:
        if self._started:
            self.open()
            self._ended = self.state_dict()
            started, self._started = self._started, []
            for each in started:
                each.finish()

    def state_dict(self) -> dict[str, Any]:
        """It is empty on the other processes. All that was logged is written first, since it will not come again."""
        if not self._started:
            return self._to_continue or self._ended
        self._write_waiting(is_patient=True)
        for each in self._started:
            if not isinstance(each.tracker, Adapter) or each.tracker.is_open:
                each.call("flush")
        states = {each.name: state for each in self._started if (state := each.call("state_dict")) is not None}
        return {"project": self._project, "trackers": states}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if not isinstance(state, Mapping) or (state and not isinstance(state.get("trackers"), Mapping)):
            raise PacelineError(f"This is not a state of trackers: {state!r}.")
        if not self._is_main:
            return
        if not self._started:
            self._to_continue = dict(state)
            return
        self._write_waiting(is_patient=True)
        states = self._states_in(state)
        for each in self._started:
            if each.name in states:
                each.call("load_state_dict", states[each.name])

    def _at_exit(self, earlier_error: BaseException | None) -> None:
        self.flush()
        if (error := last_error()) is not earlier_error:
            for each in self._started:
                if isinstance(each.tracker, Adapter) and each.tracker.is_open:
                    each.call("fail", error)

    def _states_in(self, state: Mapping[str, Any]) -> Mapping[str, Any]:
        """Another project's checkpoint is where a new run begins, as in fine-tuning."""
        states: Mapping[str, Any] = state["trackers"] if state.get("project") == self._project else {}
        return states

    def _make(self, choice: Any, options: Mapping[str, Any]) -> Any:
        if isinstance(choice, type):
            folder = [self._folder] if catalog.needs_folder(choice) else []
            return choice(self._project, *folder, **options)
        if options:
            report(f"init_kwargs for {choice.name} are not used, since log_with has an object that is already made.")
        return choice

    def _read_options(self, options: Any, argument: str) -> Options:
        """Those for a tracker that is not in use are allowed, since scripts choose `log_with` by a flag."""
        if options is None:
            return _NONE
        if not isinstance(options, Mapping) or not all(isinstance(each, Mapping) for each in options.values()):
            raise PacelineError(f"{argument} must hold a dict for each tracker, as in {{'wandb': {{...}}}}.")
        known = {*self.names, *catalog.CLASSES}
        for name in options.keys() - known:
            if guess := suggest(str(name), known):
                raise PacelineError(f"{argument} has {name!r}, which is not a tracker.{guess}")
        return options

    def _write_waiting(self, is_patient: bool) -> None:
        with _WRITING:
            while self._waiting and (is_patient or all(copy.query() for copy in self._waiting[0].copies)):
                entry = self._waiting.popleft()
                for copy in entry.copies:
                    copy.synchronize()
                self._write(settle(entry.values), entry.step, entry.options, entry.time)

    def _write(self, values: dict[str, Any], step: int | None, options: Options, at: float | None = None) -> None:
        for each in self._started:
            own = options.get(each.tracker.name, _NONE)
            if at is not None and isinstance(each.tracker, JsonLinesTracker):
                own = {**own, "at": at}
            each.log(values.copy(), step, own)  # some clients add to the dict

    def _say_idle(self, call: str) -> None:
        if self._is_main and self._choices and not self._has_said_idle:
            self._has_said_idle = True
            report(f"{call} does nothing before init_trackers, or after end_training.")


def _begin(tracker: Any, state: Any, config: Mapping[str, Any] | None) -> None:
    for method, arguments in (("load_state_dict", [state]), ("start", []), ("store_init_configuration", [config])):
        if hasattr(tracker, method) and all(argument is not None for argument in arguments):
            getattr(tracker, method)(*arguments)
