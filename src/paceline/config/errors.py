"""Paceline's error type, and the wording for processes that disagree."""

from collections.abc import Mapping, Sequence


class PacelineError(RuntimeError):
    """Something that Paceline cannot do as asked. The message says what, and what to do instead."""


def name_processes(ranks: Sequence[int]) -> str:
    return ("process " if len(ranks) == 1 else "processes ") + ", ".join(map(str, ranks))


def disagreement(subject: str, sides: Mapping[int, object], advice: str) -> PacelineError:
    """An error that shows what each process had, with equal sides on one line."""
    ranks_by_side: dict[str, list[int]] = {}
    for rank, side in sides.items():
        ranks_by_side.setdefault(str(side), []).append(rank)
    lines = "".join(f"\n  {name_processes(ranks)}: {side}" for side, ranks in ranks_by_side.items())
    return PacelineError(f"The processes disagree on {subject}:{lines}\n{advice}")


def require_same(subject: str, sides: Sequence[object] | Mapping[int, object], advice: str) -> None:
    """Raise `disagreement` unless every process has the same value."""
    by_rank = sides if isinstance(sides, Mapping) else dict(enumerate(sides))
    first = next(iter(by_rank.values()))
    if any(side != first for side in by_rank.values()):
        raise disagreement(subject, by_rank, advice)
