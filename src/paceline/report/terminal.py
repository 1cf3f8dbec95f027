"""The summary as plain text."""

from collections.abc import Iterator

from paceline.report.summary import Summary
from paceline.report.wording import printable

_MOST_PROCESSES, _MOST_VALUES, _MOST_STARTS = 32, 20, 5


def render_text(summary: Summary) -> str:
    return "\n".join(printable(line, 1000) for line in _lines(summary))


def _lines(summary: Summary) -> Iterator[str]:
    yield summary.title
    yield ""
    for finding in summary.findings:
        yield f"! {finding.fact}"
        yield f"  {finding.advice}"
    if summary.verdict:
        yield summary.verdict
    yield ""
    yield from (f"{name:<13}{value}" for name, value in summary.facts())
    if summary.shown:
        yield ""
        yield f"{summary.split_title}:"
        yield from _table(summary.split_table(), _MOST_PROCESSES)
    if len(values := summary.values_table()) > 1:
        yield ""
        yield from _table(values, _MOST_VALUES)
    if len(summary.starts) > 1:
        yield ""
        yield from _table(summary.starts_table(), _MOST_STARTS, ends_in_text=True)
    if summary.notes:
        yield ""
        yield from summary.notes


def _table(rows: list[list[str]], most: int, ends_in_text: bool = False) -> Iterator[str]:
    shown = rows[: most + 1]
    widths = [max(map(len, column)) for column in zip(*shown, strict=True)]
    if ends_in_text:
        widths[-1] = 0
    for first, *others in shown:
        yield "  ".join([first.ljust(widths[0]), *map(str.rjust, others, widths[1:])])
    if len(rows) > len(shown):
        yield f"and {len(rows) - len(shown):,} more"
