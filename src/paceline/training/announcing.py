"""The lines that say what is running."""

import sys

from paceline.config.settings import Config
from paceline.data.loader import PreparedLoader
from paceline.training.engine import Engine


class Announcer:
    def __init__(self, engine: Engine, config: Config) -> None:
        self._engine, self._config = engine, config
        self._speaks = self._is_due = not config.quiet and engine.world.rank == 0

    def say(self, text: str) -> None:
        if self._speaks:
            print("paceline:", text, file=sys.stderr)

    def announce(self, loader: PreparedLoader | None = None) -> None:
        """Once, as soon as the batch is known or training starts without a loader."""
        if self._is_due:
            self.say(", ".join(self._parts(loader)))
            self._is_due = False

    def _parts(self, loader: PreparedLoader | None) -> list[str]:
        config, layout, steps = self._config, self._engine.layout, self._engine.window.steps
        world, device = layout.world, layout.device
        where = f"{world.size} processes on {device.type} over {world.transport(device)}"
        parts = [
            where if world.size > 1 else f"1 process on {device.type}",
            "fp32" if config.mixed_precision == "no" else config.mixed_precision,
        ]
        if layout.degrees.splits_model:
            parts.append(layout.degrees.describe())
        if config.zero_stage:
            parts.append(f"DeepSpeed ZeRO-{config.zero_stage}")
        if loader is not None:
            parts.append(loader.describe_batch())
        if steps > 1:
            parts.append(f"{steps} batches a step")
        return parts
