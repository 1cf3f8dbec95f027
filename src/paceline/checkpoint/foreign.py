"""Reading a folder that Accelerate's `save_state` wrote. Its pickles may build tensors and arrays, and nothing else."""

import itertools
import pickle
import re
from collections import deque
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file

from paceline.checkpoint.manifest import damage
from paceline.checkpoint.shards import as_parts
from paceline.checkpoint.storage import Folder
from paceline.config.errors import PacelineError

_STATE_FILE = re.compile(
    r"(optimizer|scheduler)(_[0-9]+)?\.bin|scaler\.pt|(random_states|custom_checkpoint)_[0-9]+\.pkl"
)
_MODEL_FILE = re.compile(r"model(_[0-9]+)?\.safetensors|pytorch_model(_[0-9]+)?\.bin")


def is_accelerates(names: list[str]) -> bool:
    return any(map(_STATE_FILE.fullmatch, names))


def is_file(name: str) -> bool:
    return bool(_STATE_FILE.fullmatch(name) or _MODEL_FILE.fullmatch(name))


class AccelerateFolder:
    """The keys of a checkpoint of Paceline's, as far as Accelerate saves their values."""

    is_foreign = True

    def __init__(self, folder: Folder, local: Path) -> None:
        self._folder, self._local = folder, local
        self.processes = len(list(local.glob("random_states_*.pkl")))
        if not (local / "random_states_0.pkl").exists():  # written after all but the registered objects
            raise damage(folder, "random_states_0.pkl", "is missing")
        objects = itertools.takewhile(Path.exists, (local / f"custom_checkpoint_{n}.pkl" for n in itertools.count()))
        states = {
            "models": self._each("model{}.safetensors", "pytorch_model{}.bin"),
            "optimizers": self._each("optimizer{}.bin"),
            "schedulers": self._each("scheduler{}.bin"),
            "objects": list(map(self._load, objects)),
        }
        scaler = self._load(local / "scaler.pt") if (local / "scaler.pt").exists() else None
        random = self._load(local / "random_states_0.pkl")
        version, words, spare = random["random_state"]
        generators = {
            "python": (version, np.array(words, dtype=np.uint32), spare),
            "numpy": random["numpy_random_seed"],
            "cpu": random["torch_manual_seed"].numpy(),
        }
        shared = states | {
            "kinds": {key: [None] * len(each) for key, each in states.items()},
            "optimized": [None] * len(states["optimizers"]),
            "own_objects": [],
            "data_ranks": [],
            "scaler": scaler and {"scale": scaler["scale"], "good_steps": scaler["_growth_tracker"]},
        }
        self._content = {"shared": shared, "own": [{"random": {"shared": generators, "own": None}}]}

    def state(self, *path: str | int, on_cpu: bool = False) -> Any:
        node: Any = self._content
        for key in path:
            node = node[key]
        return node

    def unread(self, *path: str | int) -> Any:
        return self.state(*path)

    def weights(self, *path: str | int) -> dict[str, Any]:
        items = self.state(*path).items()
        return {key: as_parts(value) if isinstance(value, torch.Tensor) else value for key, value in items}

    def _each(self, *patterns: str) -> list[Any]:
        states: list[Any] = []
        while True:
            paths = (self._local / each.format(f"_{len(states)}" if states else "") for each in patterns)
            if (path := next(filter(Path.exists, paths), None)) is None:
                return states
            states.append(self._load(path))

    def _load(self, path: Path) -> Any:
        builders: list[Any] = [np.empty(0).__reduce__()[0], np.float64(0).__reduce__()[0]]
        # NumPy 1 and 2 pickle them under different names.
        renamed = [
            (each, f"numpy.{core}.multiarray.{each.__name__}") for each in builders for core in ("core", "_core")
        ]
        dtypes = {type(np.dtype(code)) for code in "?bhilBHILefd"}
        allowed: list[Any] = [*renamed, np.ndarray, np.dtype, *dtypes, deque]
        try:
            if path.suffix == ".safetensors":
                return load_file(path)
            with torch.serialization.safe_globals(allowed):
                return torch.load(path, map_location="cpu", weights_only=True)
        except PermissionError:
            raise
        except Exception as error:
            if isinstance(error, pickle.UnpicklingError) and (needed := re.search(r"GLOBAL (\S+)", str(error))):
                raise PacelineError(
                    f"{self._folder / path.name} is a pickle that would call {needed[1]}, so it is not loaded. If "
                    "you trust the file, allow that with torch.serialization.add_safe_globals."
                ) from None
            raise damage(self._folder, path.name, f"cannot be read ({type(error).__name__})") from error
