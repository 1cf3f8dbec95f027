"""What a report leads with."""

from typing import NamedTuple


class Finding(NamedTuple):
    kind: str
    """One of crash, restarts, nan, memory, loader, straggler, checkpoints and communication."""
    fact: str
    advice: str
    processes: tuple[int, ...] = ()
    """Those that are the cause."""

    @property
    def is_failure(self) -> bool:
        return self.kind in ("crash", "nan")
