"""A function call that travels from a notebook to its processes in a private folder, and its result back."""

import linecache
import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from paceline.config.errors import PacelineError
from paceline.config.placement import read_placement
from paceline.runtime import generators, shipping


def write(folder: Path, function: Callable[..., Any], args: tuple[Any, ...]) -> None:
    # Cells are in no file, and a traceback would show none of their lines.
    cells = {name: entry for name, entry in linecache.cache.items() if len(entry) == 4 and entry[1] is None}
    setting = (sys.path, cells, generators.snapshot(None), torch.get_default_dtype())
    with (folder / "call").open("wb") as file:
        pickle.dump(setting, file)
        try:
            shipping.dump((function, args), file)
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
        sys.path[:], cells, randomness, dtype = pickle.load(file)
        linecache.cache.update(cells)
        torch.set_default_dtype(dtype)
        function, args = pickle.load(file)
    generators.restore(randomness, None)  # so that a seed that was set in the notebook holds
    result = function(*args)
    if read_placement().local_rank == 0:
        with (folder / "result").open("wb") as file:
            shipping.dump(result, file)


if __name__ == "__main__":
    _perform(Path(sys.argv[1]))
