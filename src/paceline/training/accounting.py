"""Keeping the clock's readings in bounded space, and writing them under `project_dir` as the run goes."""

import json
import operator
import platform
import socket
import sys
import threading
import time
from importlib.metadata import version
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import psutil
import torch

from paceline.checkpoint.storage import Folder, folder_at
from paceline.config.clock import COUNTS, PHASES, clock
from paceline.config.settings import SETTINGS, Config
from paceline.config.system import IS_MACOS, IS_WINDOWS
from paceline.runtime.exiting import before_exit, last_error
from paceline.runtime.world import World

FORMAT = 1
_FIRST_SECONDS, _BETWEEN_WRITES = 0.25, 5.0
_MOST_INTERVALS, _MOST_STARTS = 512, 100
_TOTALS, _PEAKS = (*COUNTS, *PHASES), ("memory", "device_memory")


def record(world: World, device: torch.device, config: Config) -> None:
    """For a new Accelerator. With the folder of the one before, that one's record goes on."""
    earlier, project_dir = _recorders.get(world), config.project_dir
    if project_dir is None or (earlier and earlier.project_dir == project_dir):
        return
    if earlier:
        earlier.close()
    _recorders[world] = recorder = Recorder(world, device, config, project_dir)
    world.cleanup.callback(recorder.close)


class Recorder:
    """A thread writes, so that a slow disk does not hold up a step and a hung run can be told from a killed one."""

    def __init__(self, world: World, device: torch.device, config: Config, project_dir: str) -> None:
        self.project_dir, self._device = project_dir, device
        self._starts, self._name = folder_at(project_dir) / "timing", f"{world.rank}.json"
        self._folder, self._prunes = self._starts / world.start, world.rank == 0
        self._facts = _facts(world, device, config)
        self._has_warned, self._closing, self._earlier_error = False, threading.Event(), last_error()
        stream: Any = None if device.type == "cpu" else torch.accelerator.current_stream(device)
        clock.start(self._read, (lambda: not stream.query()) if hasattr(stream, "query") else bool)
        self._began, self._spacing = clock.since, _FIRST_SECONDS
        self._readings: list[tuple[float, ...]] = []
        self._read()
        self._thread = threading.Thread(target=self._keep_writing, name="paceline-timing", daemon=True)
        self._thread.start()
        before_exit(self.close)

    def close(self) -> None:
        if not self._closing.is_set():
            clock.due, clock.thread = 0, None
            clock.charge(0)
            self._facts["state"] = "ended"
            if (error := last_error()) is not self._earlier_error:
                self._facts |= {"state": "failed", "error": f"{type(error).__name__}: {error}"[:2000]}
            self._closing.set()
            self._thread.join()

    def _read(self) -> None:
        """Readings are running totals, so dropping every other one merges neighbouring intervals."""
        on_device = 0
        if hasattr(module := torch.get_device_module(self._device), "max_memory_allocated"):
            on_device = module.max_memory_allocated(self._device)
        if len(self._readings) > _MOST_INTERVALS:
            self._readings, self._spacing = self._readings[::2], 2 * self._spacing
        totals = (*clock.counts.values(), *clock.seconds)
        self._readings.append((clock.since - self._began, *totals, _peak_memory(), on_device))
        clock.due = clock.since + self._spacing

    def _keep_writing(self) -> None:
        is_last = False
        while not is_last:
            is_last = self._closing.wait(_BETWEEN_WRITES)
            try:
                self._write()
            except Exception as error:  # each store's client has error types of its own
                if not self._has_warned:
                    print(f"paceline: Could not write timings in {self._folder}: {error}", file=sys.stderr)
                self._has_warned = True

    def _write(self) -> None:
        columns = dict(zip(("end", *_TOTALS, *_PEAKS), zip(*list(self._readings), strict=True), strict=True))
        intervals = {
            name: [
                round(each, 6) for each in (map(operator.sub, column[1:], column) if name in _TOTALS else column[1:])
            ]
            for name, column in columns.items()
        }
        content = self._facts | {"updated": time.time(), "loader_workers": clock.loader_workers, "intervals": intervals}
        self._folder.make()
        self._folder.write(f"{self._name}.new", [json.dumps(content, default=str).encode()])
        self._folder.replace(f"{self._name}.new", self._name)
        if self._prunes:
            self._prunes = False
            _prune(self._starts)


def _facts(world: World, device: torch.device, config: Config) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "process": world.rank,
        "processes": world.size,
        "host": socket.gethostname(),
        "device": str(device),
        "transport": world.transport(device),
        "script": Path(sys.argv[0]).name if sys.argv else "",
        "began": time.time(),
        "state": "running",
        "error": None,
        "restarts": world.placement.restarts,
        # A URL may hold a password.
        "settings": {name: getattr(config, name) for name in SETTINGS if name != "project_dir"},
        "versions": {"paceline": version("paceline"), "torch": torch.__version__, "python": platform.python_version()},
    }


def _prune(starts: Folder) -> None:
    """Only files of the recorder's own naming are removed."""
    for start in sorted(filter(World.START.fullmatch, starts.names()))[:-_MOST_STARTS]:
        for name in (each for each in (starts / start).names() if each.partition(".json")[0].isdigit()):
            (starts / start).remove(name)
        (starts / start).remove_if_empty()


def _peak_memory() -> int:
    if IS_WINDOWS:
        return int(getattr(psutil.Process().memory_info(), "peak_wset", 0))
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if IS_MACOS else 1024)


_recorders: WeakKeyDictionary[World, Recorder] = WeakKeyDictionary()
