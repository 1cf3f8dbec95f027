"""The types that a setting can have, and how each is read from a Python value or from text."""

import operator
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from paceline.config.errors import PacelineError

_LONGEST_TIMEOUT = timedelta(days=365).total_seconds()
_SIZE = re.compile(r"([0-9._]+(?:e[0-9]+)?) *(?:([kmgt])(i?))?b?")
_SWITCH_WORDS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)


@dataclass(frozen=True)
class Kind:
    expected: str
    convert: Callable[[Any], Any]
    choices: tuple[str, ...] = ()

    def read(self, value: object, what: str) -> Any:
        try:
            return self.convert(value)
        except (AttributeError, KeyError, TypeError, ValueError, OverflowError):
            raise PacelineError(f"{what} is {value!r}, but must be {self.expected}.") from None


def word(value: object) -> str:
    return str(value).strip().lower()


def one_of(*words: str) -> Kind:
    return Kind("one of " + ", ".join(words), lambda value: words[words.index(word(value))], words)


def whole_number(least: int, most: int | None = None) -> Kind:
    def convert(value: Any) -> int:
        number = int(value) if isinstance(value, str) else operator.index(value)
        if number < least or (most is not None and number > most) or isinstance(value, bool):
            raise ValueError
        return number

    return Kind(f"a whole number, {least} " + ("or more" if most is None else f"to {most}"), convert)


def _seconds(value: Any, may_be_zero: bool = False) -> float:
    seconds = value.total_seconds() if isinstance(value, timedelta) else float(value)
    if not 0 <= seconds <= _LONGEST_TIMEOUT or not (seconds or may_be_zero):
        raise ValueError
    return seconds


def _limit(value: Any) -> float:
    number = 0.0 if word(value) == "none" else float(value)
    if not number >= 0:
        raise ValueError
    return number


def _text(value: Any) -> str:
    if not (text := os.fsdecode(value)).strip() or "\0" in text:
        raise ValueError
    os.fsencode(text)
    return text


def _bytes(value: Any) -> Any:
    if not isinstance(value, str):
        return COUNT.convert(int(value) if isinstance(value, float) else value)
    number, unit, binary = _SIZE.fullmatch(word(value)).groups()  # type: ignore[union-attr]
    return COUNT.convert(int(float(number) * (1024 if binary else 1000) ** " kmgt".index(unit or " ")))


def show_bytes(size: float) -> str:
    power = min(max(int(size).bit_length() - 1, 0) // 10, 4)
    return f"{size / 1024**power:.{1 if power else 0}f} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def _span(value: Any) -> tuple[int, int]:
    parts = value if isinstance(value, tuple) else str(value).split(":")
    least, most = map(COUNT.convert, parts * 2 if len(parts) == 1 else parts)
    if least > most:
        raise ValueError
    return least, most


def _host(value: Any) -> str:
    host = str.strip(value).removeprefix("[").removesuffix("]")
    if not re.fullmatch(r"[\w.:%-]+", host) or host.count(":") == 1:
        raise ValueError
    host.encode("idna")  # as the resolver will
    return host


def _devices(value: Any) -> str:
    parts = value if isinstance(value, list | tuple) else str(value).strip("[] ").removesuffix(",").split(",")
    ids = [str(part).strip() for part in parts]
    if list(map(word, ids)) == ["all"]:
        return "all"
    if not 0 < len(set(ids)) == len(ids) or not all(re.fullmatch(r"[0-9]+|(GPU|MIG)-[\w/-]+", each) for each in ids):
        raise ValueError
    return ",".join(ids)


def _backend(value: Any) -> str | bool:
    if word(value) in _SWITCH_WORDS:
        return _SWITCH_WORDS[word(value)] and "inductor"
    return re.fullmatch(r"[\w-]+", word(_text(value)))[0]  # type: ignore[index]


def _names(value: Any) -> tuple[str, ...]:
    parts = value.split(",") if isinstance(value, str) else [value] if isinstance(value, type) else value
    return tuple(part.__name__ if isinstance(part, type) else _text(part).strip() for part in parts)


SWITCH = Kind("true or false", lambda value: _SWITCH_WORDS[word(value)])
COUNT = whole_number(1)
INDEX = whole_number(0)
PORT = whole_number(0, 65535)
SPAN = Kind("a number, or a range such as 2:4", _span)
SECONDS = Kind("a number of seconds, above 0 and at most a year", _seconds)
PAUSE = Kind("a number of seconds, from 0 to a year", lambda value: _seconds(value, may_be_zero=True))
LIMIT = Kind("a number, or 0 for none", _limit)
BYTES = Kind("a size such as 5GB, 500 MiB or a number of bytes", _bytes)
NAME = Kind("a name", _text)
PATH = Kind("a path", _text)
LOCATION = Kind("a path or a URL", _text)
NAMES = Kind("names of classes or paths of modules, such as Block or layers.*", _names)
BACKEND = Kind(
    "true, false or the name of a backend",
    _backend,
)
SHARDS = Kind(
    "a whole number, all or machine",
    lambda value: word(value) if word(value) in ("all", "machine") else COUNT.convert(value),
)
HOST = Kind("a host name or an IP address, without a port", _host)
DEVICES = Kind("all, or different ids such as 0,1", _devices)
