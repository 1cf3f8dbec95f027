"""A function call that travels from a notebook to its processes in a private folder, and its result back."""

import linecache
import multiprocessing
import pickle
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from paceline.config.errors import PacelineError
from paceline.config.placement import read_placement
from paceline.runtime import generators, shipping

# What a notebook may have set that changes how its code runs, each with how to read it and how to change it.
_SWITCHES: list[tuple[Callable[[], Any], Callable[[Any], object]]] = [
    (torch.get_default_dtype, torch.set_default_dtype),
    (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    (
        lambda: (torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()),
        lambda both: torch.use_deterministic_algorithms(both[0], warn_only=both[1]),
    ),
    (lambda: torch.backends.cudnn.deterministic, partial(setattr, torch.backends.cudnn, "deterministic")),
    (lambda: torch.backends.cudnn.benchmark, partial(setattr, torch.backends.cudnn, "benchmark")),
    (partial(multiprocessing.get_start_method, allow_none=True), partial(multiprocessing.set_start_method, force=True)),
]


def write(folder: Path, function: Callable[..., Any], args: tuple[Any, ...]) -> None:
    # Cells are in no file, and a traceback would show none of their lines.
    cells = {name: entry for name, entry in linecache.cache.items() if len(entry) == 4 and entry[1] is None}
    with (folder / "call").open("wb") as file:
        pickle.dump((sys.path, cells, generators.snapshot(None), [read() for read, _ in _SWITCHES]), file)
        try:
            pickler = shipping.Pickler(file)
            pickler.dump((function, args))
            pickler.dump(dict(pickler.from_main))
        except (pickle.PicklingError, TypeError, RuntimeError) as error:
            raise PacelineError(
                f"The function, or something that it uses, cannot be sent to another process: {error}. "
                "Make such things, the Accelerator among them, inside the function."
            ) from error


def read_result(folder: Path) -> Any:
    if not (folder / "result").exists():
        raise PacelineError("The function left its process, as with sys.exit, and so has no result.")
    with (folder / "result").open("rb") as file:
        return pickle.load(file)


def _perform(folder: Path) -> None:
    with (folder / "call").open("rb") as file:
        sys.path[:], cells, randomness, switches = pickle.load(file)
        linecache.cache.update(cells)
        for (read, change), value in zip(_SWITCHES, switches, strict=True):
            if read() != value:
                change(value)
        unpickler = pickle.Unpickler(file)
        function, args = unpickler.load()
        # Where `torch.save` and loader workers look for a class that a cell defined.
        sys.modules["__main__"] = sys.modules["__mp_main__"] = main = ModuleType("__main__")
        vars(main).update(unpickler.load())
    generators.restore(randomness, None)  # so that a seed that was set in the notebook holds
    result = function(*args)
    if read_placement().local_rank == 0:
        with (folder / "result").open("wb") as file:
            shipping.Pickler(file).dump(result)


if __name__ == "__main__":
    _perform(Path(sys.argv[1]))
