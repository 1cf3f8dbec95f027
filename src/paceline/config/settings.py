"""Every setting, and the one function that decides its value."""

import operator
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from datetime import timedelta
from typing import Any

from paceline.config import environment
from paceline.config.errors import PacelineError

_LONGEST_TIMEOUT = timedelta(days=365).total_seconds()
_SIZE = re.compile(r"([0-9.]+) *(?:([kmgt])(i?))?b?")
_SWITCH_WORDS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)


@dataclass(frozen=True)
class Kind:
    """A type of setting: how to read one, from a Python value or from text."""

    expected: str
    convert: Callable[[Any], Any]

    def read(self, value: object, what: str) -> Any:
        try:
            return self.convert(value)
        except (AttributeError, KeyError, TypeError, ValueError, OverflowError):
            raise PacelineError(f"{what} is {value!r}, but must be {self.expected}.") from None


def _word(value: object) -> str:
    return str(value).strip().lower()


def _count(value: Any) -> int:
    number = int(value) if isinstance(value, str) else operator.index(value)
    if number < 1 or isinstance(value, bool):
        raise ValueError
    return number


def _seconds(value: Any) -> float:
    seconds = value.total_seconds() if isinstance(value, timedelta) else float(value)
    if not 0 < seconds <= _LONGEST_TIMEOUT:
        raise ValueError
    return seconds


def _location(value: Any) -> str:
    if not (text := os.fsdecode(value)).strip():
        raise ValueError
    return text


def _bytes(value: Any) -> int:
    if not isinstance(value, str):
        return _count(value)
    number, unit, binary = _SIZE.fullmatch(_word(value)).groups()  # type: ignore[union-attr]
    return _count(int(float(number) * (1024 if binary else 1000) ** " kmgt".index(unit or " ")))


def one_of(*words: str) -> Kind:
    return Kind("one of " + ", ".join(words), lambda value: words[words.index(_word(value))])


SWITCH = Kind("true or false", lambda value: _SWITCH_WORDS[_word(value)])
COUNT = Kind("a whole number, 1 or more", _count)
SECONDS = Kind("a number of seconds, above 0 and at most a year", _seconds)

LOCATION = Kind("a path or a URL", _location)
BYTES = Kind("a size such as 5GB, 500 MiB or a number of bytes", _bytes)


def _setting(default: Any, kind: Kind, summary: str) -> Any:
    return field(default=default, metadata={"kind": kind, "summary": summary})


@dataclass(frozen=True)
class Config:
    """The settings of one `Accelerator`. Flags and environment variables are generated from the fields."""

    mixed_precision: str = _setting("no", one_of("no", "bf16", "fp16"), "the precision of the forward pass")
    gradient_accumulation_steps: int = _setting(1, COUNT, "micro-batches in each optimizer step")
    split_batches: bool = _setting(True, SWITCH, "treat a loader's batch as the global batch")
    dispatch_batches: bool = _setting(False, SWITCH, "read data on the main process alone, and deal it out")
    cpu: bool = _setting(False, SWITCH, "use the CPU even where there is a GPU")
    tune: bool = _setting(True, SWITCH, "tune the optimizer, allocator, core pinning and matrix library")
    transport: str = _setting("auto", one_of("auto", "shm", "gloo"), "how CPU tensors travel")
    timeout: float = _setting(1800.0, SECONDS, "seconds that a process waits for the others")
    quiet: bool = _setting(False, SWITCH, "leave out the line that says what is running")
    project_dir: str | None = _setting(None, LOCATION, "the folder for numbered checkpoints")
    keep_checkpoints: int | None = _setting(None, COUNT, "how many numbered checkpoints to keep")
    sources: Mapping[str, str] = field(default_factory=dict, compare=False)
    """Where each value that is not a default came from."""


SETTINGS = {setting.name: setting for setting in fields(Config) if setting.metadata}


def resolve(arguments: Mapping[str, Any], flags: Mapping[str, Any] | None = None) -> Config:
    """Decide each setting: default < environment < flags < arguments. `None` means not given."""
    flags = environment.read_flags() if flags is None else flags
    values, sources = {}, {}
    for name, setting in SETTINGS.items():
        variable = f"PACELINE_{name.upper()}"
        for source, value in (
            (f"The environment variable {variable}", environment.read_variable(variable)),
            (f"The flag --{name}", flags.get(name)),
            (f"The argument {name}", arguments.get(name)),
        ):
            if value is not None:
                values[name] = setting.metadata["kind"].read(value, source)
                sources[name] = source
    return Config(**values, sources=sources)
