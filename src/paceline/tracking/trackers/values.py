"""Taking logged values as they are at the call, without waiting for a device."""

import argparse
import math
import operator
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from paceline.config.errors import PacelineError
from paceline.tensors import nested
from paceline.tensors.sharded import require_whole

_PLAIN = frozenset((float, int, str))


def capture(values: Mapping[str, Any]) -> tuple[dict[str, Any], list[torch.Event]]:
    """A copy that later changes cannot reach, and the events after which it may be given to `settle`."""
    devices: set[torch.device] = set()
    copy = {name: value if type(value) in _PLAIN else _copy(value, devices) for name, value in values.items()}
    return copy, [torch.accelerator.current_stream(device).record_event() for device in devices] if devices else []


def _copy(value: Any, devices: set[torch.device]) -> Any:
    if isinstance(value, Tensor):
        require_whole(value)
        if value.is_cpu:
            return value.item() if value.numel() == 1 else value.detach().clone()
        if value.is_meta:
            raise PacelineError("A tensor on the meta device has no values to log.")
        if value.device.type != getattr(torch.accelerator.current_accelerator(), "type", None):
            return _copy(value.cpu(), devices)  # torch offers no events for it
        devices.add(value.device)
        return value.detach().to("cpu", non_blocking=True)  # queued ahead of whatever changes it later
    if isinstance(value, np.ndarray | np.generic):
        return value.item() if value.size == 1 else value.copy()
    if isinstance(value, Mapping):
        return {name: _copy(item, devices) for name, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_copy(item, devices) for item in value)
    return value


def settle(values: dict[str, Any]) -> dict[str, Any]:
    """Turn the one-element tensors that have arrived into numbers."""
    settled: dict[str, Any] = nested.map_tensors(lambda each: each.item() if each.numel() == 1 else each, values)
    return settled


def read_step(step: Any) -> int:
    try:
        return int(step) if isinstance(step, float) and step.is_integer() else operator.index(step)
    except TypeError:
        raise PacelineError(f"step must be a whole number, but it is {step!r}.") from None


def read_config(config: Any) -> dict[str, Any]:
    if isinstance(config, argparse.Namespace):
        return dict(vars(config))
    if not isinstance(config, list | tuple) and (items := nested.children(config)) is not None:
        return items
    raise PacelineError(f"config must be a dict, a dataclass or a Namespace, but it is a {type(config).__name__}.")


def flatten(values: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Nested dicts' values under names like `loss/train`. One-element arrays become numbers."""
    for name, value in values.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{name}/")
            continue
        if isinstance(value, Tensor | np.ndarray | np.generic) and math.prod(value.shape) == 1:
            value = value.item()
        yield f"{prefix}{name}", value


def with_text_names(values: Mapping[Any, Any]) -> dict[str, Any]:
    return {name if isinstance(name, str) else str(name): value for name, value in values.items()}


def as_json(value: Any) -> Any:
    """The nearest thing that strict JSON can hold. `float` reads the texts for NaN and the infinities."""
    if isinstance(value, Tensor | np.ndarray | np.generic):
        return as_json(value.tolist())
    if isinstance(value, float) and not math.isfinite(value):
        return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
    if value is None or isinstance(value, str | int | float):
        return value
    if (items := nested.children(value)) is None:
        return str(value)
    if isinstance(value, list | tuple):
        return [as_json(item) for item in value]
    return {str(name): as_json(item) for name, item in items.items()}
