"""Matching the loaders of this run with those of a checkpoint."""

import itertools
from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary

from paceline.config.errors import PacelineError
from paceline.config.sites import warn
from paceline.data.loader import PreparedLoader
from paceline.runtime.team import Team

Entry = dict[str, Any]

_START_OVER = "or pass skip=['loaders'] to load_state, which starts them from the beginning."


class Roster:
    def __init__(self, team: Team) -> None:
        self._team = team
        self._numbers = itertools.count()
        # Weak, since a dropped loader must stop its persistent workers.
        self._loaders: WeakValueDictionary[int, PreparedLoader] = WeakValueDictionary()
        self._unclaimed: list[Entry] = []

    def __contains__(self, loader: object) -> bool:
        return any(each is loader for each in self._loaders.values())

    def batch_sizes(self) -> list[int]:
        return [size for loader in self._loaders.values() if (size := loader.total_batch_size)]

    def add(self, loader: PreparedLoader) -> None:
        """A loader that is prepared after `load_state` takes the place of one that is just like it."""
        self._loaders[next(self._numbers)] = loader
        alike = [entry for entry in self._unclaimed if entry["data"] == loader.identity]
        # One that the script makes anew for each epoch must keep that epoch's seed.
        for entry in [each for each in alike if each["progress"]["pass"] or each["origin"] == loader.origin][:1]:
            self._unclaimed = [each for each in self._unclaimed if each is not entry]
            loader.progress.load(self._fitted(entry, loader))

    def state(self) -> dict[int, Entry]:
        """What this process has to save. The main one speaks for loaders that all read alike."""
        entries = {
            number: {
                "data": loader.identity,
                "origin": loader.origin,
                "split_among": self._split_among(loader),
                "progress": loader.progress.state(),
            }
            for number, loader in self._loaders.items()
            if loader.is_presplit or self._team.rank == 0
        }
        return entries | {-1 - number: entry for number, entry in enumerate(self._unclaimed)}

    def plan_load(self, saved: dict[int, Entry]) -> Callable[[], None]:
        """Check that the checkpoint's loaders can be resumed, and return what does it."""
        entries, others, pairs = list(saved.values()), [], []
        for loader in self._loaders.values():
            alike = [at for at, entry in enumerate(entries) if entry["data"] == loader.identity]
            if alike:
                pairs.append((loader, entries.pop(alike[0])))
            else:
                others.append(loader)
        pairs += zip(others, entries, strict=False)
        states = [(loader, self._fitted(entry, loader)) for loader, entry in pairs]

        def load() -> None:
            self._unclaimed = entries[len(others) :]
            for loader, state in states:
                loader.progress.load(state)

        return load

    def drop_unclaimed(self) -> None:
        unclaimed, self._unclaimed = self._unclaimed, []
        for entry in unclaimed:
            if (record := entry["progress"]["pass"]) and record["is_trained"] and self._team.rank == 0:
                warn(
                    f"The checkpoint was saved within an epoch over a loader with {_list(entry['data'])}. Training "
                    "goes on with no such loader prepared, so that epoch is not resumed."
                )

    def _split_among(self, loader: PreparedLoader) -> int | None:
        return self._team.size if loader.is_presplit else None

    def _fitted(self, entry: Entry, loader: PreparedLoader) -> dict[str, Any]:
        saved = entry["data"]
        state: dict[str, Any] = entry["progress"]
        differing = [name for name in saved | loader.identity if saved.get(name) != loader.identity.get(name)]
        if "subset" in differing and "samples" not in differing and saved["subset"] and loader.identity["subset"]:
            raise PacelineError(
                "A loader's subset has other indices than when the checkpoint was saved, so validation data may have "
                f"been trained on. Seed the split with paceline.set_seed, {_START_OVER}"
            )
        if differing and state["pass"]:
            raise PacelineError(
                f"The checkpoint was saved within an epoch over a loader with {_list(saved, differing)}, but this "
                f"run's has {_list(loader.identity, differing)}. Make them equal, {_START_OVER}"
            )
        if entry["split_among"] == self._split_among(loader) and set(differing) <= {"batch_size", "drop_last"}:
            return state
        # The rest describes other data, or another process's part of it.
        state = state | {"attributes": loader.progress.attributes.only_epochs(state["attributes"]), "stream": None}
        return state | {"pass": state["pass"] and state["pass"] | {"first_mark": None}}


def _list(identity: dict[str, Any], names: list[str] | None = None) -> str:
    return ", ".join(f"{name}={identity.get(name)}" for name in names or ("samples", "batch_size"))
