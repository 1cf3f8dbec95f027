"""Paceline's error type, and the wording for processes that disagree."""

from collections.abc import Iterable, Mapping, Sequence
from difflib import get_close_matches
from itertools import groupby

OUT_OF_MEMORY = "the report that memory has run out"
"""The name of a message that answers any other."""


class PacelineError(RuntimeError):
    """Something that Paceline cannot do as asked. The message says what, and what to do instead."""


class InvalidValueError(PacelineError, ValueError):
    """For the drop-in, whose callers expect a ValueError."""


class PeerLostError(PacelineError):
    """Another process has ended, failed or not come. Its own error, if it has one, is the cause."""


class PeerOutOfMemoryError(PacelineError):
    """Raised on all processes when one has run out of memory under `find_executable_batch_size`."""


def suggest(name: str, known: Iterable[str], prefix: str = "") -> str:
    return "".join(f" Did you mean {prefix}{match}?" for match in get_close_matches(name, list(known), 1))


def name_processes(ranks: Sequence[int]) -> str:
    runs = ([rank for _, rank in run] for _, run in groupby(enumerate(ranks), lambda pair: pair[1] - pair[0]))
    parts = (f"{run[0]} to {run[-1]}" if len(run) > 3 else ", ".join(map(str, run)) for run in runs)
    return ("process " if len(ranks) == 1 else "processes ") + ", ".join(parts)


def some_of(names: Sequence[str], shown: int = 3) -> str:
    return ", ".join(names[:shown]) + (f" and {len(names) - shown} more" if len(names) > shown else "")


def ranks_by_side(sides: Mapping[int, object]) -> dict[str, list[int]]:
    ranks: dict[str, list[int]] = {}
    for rank, side in sorted(sides.items()):
        ranks.setdefault(str(side), []).append(rank)
    return ranks


def disagreement(subject: str, sides: Mapping[int, object], advice: str) -> PacelineError:
    """An error that shows what each process had, with equal sides on one line."""
    lines = "".join(f"\n  {name_processes(ranks)}: {side}" for side, ranks in ranks_by_side(sides).items())
    return PacelineError(f"The processes disagree on {subject}:{lines}\n{advice}")


def require_same(subject: str, sides: Sequence[object] | Mapping[int, object], advice: str) -> None:
    """Raise `disagreement` unless every process has the same value."""
    by_rank = sides if isinstance(sides, Mapping) else dict(enumerate(sides))
    first = next(iter(by_rank.values()))
    if any(side != first for side in by_rank.values()):
        raise disagreement(subject, by_rank, advice)
