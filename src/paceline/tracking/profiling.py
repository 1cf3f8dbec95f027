"""torch's profiler, with a trace for each process."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch


@contextmanager
def profiling(
    rank: int, folder: str | Path | None, on_trace_ready: Callable[[Any], None] | None = None, **options: Any
) -> Iterator[torch.profiler.profile]:
    """Writes `profile_<rank>.json`, and for each later cycle of a schedule `profile_<rank>_<cycle>.json`."""
    cycles = itertools.count()

    def export(profiler: torch.profiler.profile) -> None:
        if folder is not None:
            cycle = next(cycles)
            Path(folder).mkdir(parents=True, exist_ok=True)
            profiler.export_chrome_trace(str(Path(folder, f"profile_{rank}{f'_{cycle}' * bool(cycle)}.json")))
        if on_trace_ready:
            on_trace_ready(profiler)

    with torch.profiler.profile(on_trace_ready=export, **options) as profiler:
        yield profiler
