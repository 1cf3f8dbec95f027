"""Reading a folder with Accelerate's file names. Its pickles may build tensors and arrays, and nothing else."""

import itertools
import pickle
import re
from collections import deque
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file

from paceline.checkpoint import distributed
from paceline.checkpoint.manifest import damage
from paceline.checkpoint.shards import as_parts
from paceline.checkpoint.storage import Folder, LocalFolder
from paceline.config.errors import PacelineError
from paceline.runtime.generators import Snapshot

_STATE_FILE = re.compile(
    r"(optimizer|scheduler)(_[0-9]+)?\.bin|scaler\.pt|(random_states|custom_checkpoint)_[0-9]+\.pkl"
)
_MODEL_FILE = re.compile(r"model(_[0-9]+)?\.safetensors|pytorch_model(_fsdp)?(_[0-9]+)?\.bin")
_MODEL_FORMS = (("model", ".safetensors"), ("pytorch_model", ".bin"), ("pytorch_model_fsdp", ".bin"))


def is_accelerates(names: list[str]) -> bool:
    return any(map(_STATE_FILE.fullmatch, names))


def is_file(name: str) -> bool:
    return bool(_STATE_FILE.fullmatch(name) or _MODEL_FILE.fullmatch(name))


def numbered(stem: str, number: int, ending: str) -> str:
    return f"{stem}_{number}{ending}" if number else stem + ending


def model_names(number: int) -> list[str]:
    files = [numbered(stem, number, ending) for stem, ending in _MODEL_FORMS]
    return [*files, f"pytorch_model_fsdp_{number}"]


def optimizer_names(number: int) -> list[str]:
    return [numbered("optimizer", number, ".bin"), f"optimizer_{number}"]


class AccelerateFolder:
    """The keys of a checkpoint of Paceline's, as far as Accelerate saves their values."""

    is_foreign = True

    def __init__(
        self,
        folder: Folder,
        local: Path,
        names: Collection[str] | None = None,
        live: Mapping[str, Any] = {},
        options: Mapping[str, Any] | None = None,
    ) -> None:
        """Only `names` are read, if given. `live` has the sharded tensors that are to be filled, by name.

        `options` are the drop-in's for `torch.load`. It trusts a registered object's file, as Accelerate does.
        """
        self._folder, self._local, self._live, self._options = folder, local, live, options
        self._names = {name.partition("/")[0] for name in names or LocalFolder(local).names()}
        self.processes = len(list(local.glob("random_states_*.pkl")))
        if not (local / "random_states_0.pkl").exists():  # written after all but the registered objects
            raise damage(folder, "random_states_0.pkl", "is missing")
        states = {
            "models": self._each(model_names),
            "optimizers": self._each(optimizer_names),
            "schedulers": self._each(lambda number: [numbered("scheduler", number, ".bin")]),
            "objects": self._each(lambda number: [f"custom_checkpoint_{number}.pkl"]),
        }
        scaler = self._load("scaler.pt") if "scaler.pt" in self._names else None
        shared = states | {
            "kinds": {key: [None] * len(each) for key, each in states.items()},
            "optimized": [None] * len(states["optimizers"]),
            "own_objects": [],
            "data_ranks": [],
            "scaler": scaler and {"scale": scaler["scale"], "good_steps": scaler["_growth_tracker"]},
        }
        random = {"shared": generators_in(self._load("random_states_0.pkl")), "own": None}
        self._content = {"shared": shared, "own": [{"random": random}]}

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

    def _each(self, names_of: Callable[[int], list[str]]) -> list[Any]:
        found = (next(filter(self._names.__contains__, names_of(number)), None) for number in itertools.count())
        return [self._load(name) for name in itertools.takewhile(bool, found) if name]

    def _load(self, name: str) -> Any:
        is_trusted = self._options is not None and name.startswith("custom_checkpoint")
        if self._options is None and (self._local / name).is_dir():
            raise PacelineError(
                f"{self._folder / name} is described by a pickle, which could run code. If you trust it, load it "
                "with paceline.compat, or get its weights with `accelerate merge-weights`."
            )
        options = {"weights_only": not is_trusted, **(self._options or {})}
        return read_file(self._folder, self._local / name, self._live, options)


def generators_in(random: Mapping[str, Any], device: torch.device | None = None) -> Snapshot:
    version, words, spare = random["random_state"]
    on_devices = random.get(f"torch_{device.type}_manual_seed", ()) if device and device.type != "cpu" else ()
    return {
        "python": (version, np.array(words, dtype=np.uint32), spare),
        "numpy": random["numpy_random_seed"],
        "cpu": random["torch_manual_seed"].numpy(),
        **({device.type: on_devices[device.index].numpy()} if device and len(on_devices) > (device.index or 0) else {}),
    }


def read_file(folder: Folder, path: Path, live: Mapping[str, Any] = {}, options: Mapping[str, Any] = {}) -> Any:
    try:
        if path.is_dir():
            return next(iter(distributed.read(path, live).values()))  # under the one key "model" or "optimizer"
        if path.suffix == ".safetensors":
            return load_file(path)
        with torch.serialization.safe_globals(plain_globals()):
            return torch.load(path, **{"map_location": "cpu", "weights_only": True, **options})
    except PermissionError:
        raise
    except Exception as error:
        if isinstance(error, pickle.UnpicklingError) and (needed := re.search(r"GLOBAL (\S+)", str(error))):
            raise PacelineError(
                f"{folder / path.name} is a pickle that would call {needed[1]}, so it is not loaded. If "
                "you trust the file, allow that with torch.serialization.add_safe_globals."
            ) from None
        raise damage(folder, path.name, f"cannot be read ({type(error).__name__})") from error


def plain_globals() -> list[Any]:
    """What NumPy's arrays and numbers are pickled with. NumPy 1 and 2 have different names for some."""
    builders: list[Any] = [np.empty(0).__reduce__()[0], np.float64(0).__reduce__()[0]]
    renamed = [(each, f"numpy.{core}.multiarray.{each.__name__}") for each in builders for core in ("core", "_core")]
    return [*renamed, np.ndarray, np.dtype, *{type(np.dtype(code)) for code in "?bhilBHILefd"}, deque]
