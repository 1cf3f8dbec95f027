"""Reading and changing environment variables."""

import functools
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from paceline.compat._variables import switch, variable
from paceline.compat.state import PartialState
from paceline.config import environment, kinds
from paceline.config.errors import InvalidValueError, PacelineError
from paceline.tuning.pinning import pin_near

_PREFIX = "ACCELERATE_"


def str_to_bool(value: str, to_bool: bool = False) -> int | bool:
    try:
        is_on = kinds.SWITCH.read({"y": "1", "t": "1", "n": "0", "f": "0"}.get(value.lower(), value), "The value")
    except PacelineError as error:
        raise InvalidValueError(str(error)) from None
    return bool(is_on) if to_bool else int(is_on)


def get_int_from_env(env_keys: Iterable[str], default: int) -> int:
    return next((number for key in env_keys if (number := int(variable(key, -1))) >= 0), default)


def parse_flag_from_env(key: str, default: bool = False) -> bool:
    return bool(switch(key, default))


def parse_choice_from_env(key: str, default: str = "no") -> str:
    return str(variable(key, default))


def are_libraries_initialized(*library_names: str) -> list[str]:
    return [name for name in library_names if name in sys.modules]


def convert_dict_to_env_variables(current_env: dict[str, str]) -> list[str]:
    """Lines for a shell, without those that it would not take as plain text."""
    plain = {
        name: value for name, value in current_env.items() if value and re.fullmatch(r"[\w@%+=:,./-]+", name + value)
    }
    return [f"{name}={value}\n" for name, value in plain.items()]


def check_cuda_fp8_capability() -> bool:
    return torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 9)


def set_numa_affinity(local_process_index: int, verbose: bool | None = None) -> None:
    """Keep this process on the cores nearest to that GPU."""
    if (kind := torch.accelerator.current_accelerator(check_available=True)) is not None:
        pin_near(PartialState()._world, torch.device(kind.type, local_process_index))


override_numa_affinity = set_numa_affinity


def purge_accelerate_environment(func_or_cls: Any) -> Any:
    """A decorator that undoes what a function, or each test of a class, does to the ACCELERATE_ variables."""
    if isinstance(func_or_cls, type):
        for name in (each for each in dir(func_or_cls) if each.startswith("test")):
            setattr(func_or_cls, name, purge_accelerate_environment(getattr(func_or_cls, name)))
        return func_or_cls

    @functools.wraps(func_or_cls)
    def purging(*args: Any, **kwargs: Any) -> Any:
        before = environment.read_all()
        try:
            return func_or_cls(*args, **kwargs)
        finally:
            others = {name: value for name, value in environment.read_all().items() if not name.startswith(_PREFIX)}
            environment.replace_all(others | {name: before[name] for name in before if name.startswith(_PREFIX)})

    return purging


@contextmanager
def patch_environment(**kwargs: Any) -> Iterator[None]:
    with environment.patched({name.upper(): str(value) for name, value in kwargs.items()}):
        yield


@contextmanager
def clear_environment() -> Iterator[None]:
    before = environment.read_all()
    environment.replace_all({})
    try:
        yield
    finally:
        environment.replace_all(before)
