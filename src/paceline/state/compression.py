"""What PowerSGD carries from one step to the next."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from paceline.checkpoint.saved import Saved
from paceline.parallel.compression import PowerSGD
from paceline.training.engine import Engine


def collect(engine: Engine, names: dict[int, str], shared: dict[str, Any], own: dict[str, Any]) -> None:
    if isinstance(compressor := engine.gradients.compressor, PowerSGD):
        numbers = _numbers(engine, names).items()
        shared["powersgd"] = {name: compressor.bases[at] for name, at in numbers if at in compressor.bases}
        own["powersgd"] = {name: compressor.errors[at] for name, at in numbers if at in compressor.errors}


def plan_load(engine: Engine, names: dict[int, str], saved: Saved) -> Callable[[], None]:
    """Only the sum of the errors matters, so any number of processes can take them over."""
    if not isinstance(compressor := engine.gradients.compressor, PowerSGD):
        return lambda: None
    numbers, stored = _numbers(engine, names), saved.state("shared", "powersgd")
    errors: dict[int, Tensor] = {}
    for rank in range(engine.team.rank, saved.processes if stored else 0, engine.team.size):
        for name, error in saved.state("own", rank, "powersgd").items():
            errors[numbers[name]] = error + errors.get(numbers[name], 0)

    def load() -> None:
        compressor.bases, compressor.errors = {numbers[name]: basis for name, basis in stored.items()}, errors

    return load


def _numbers(engine: Engine, names: dict[int, str]) -> dict[str, int]:
    return {names[id(each)]: at for at, each in enumerate(engine.gradients.parameters) if id(each) in names}
