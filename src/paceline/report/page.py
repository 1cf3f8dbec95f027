"""The summary as one HTML file that needs nothing else."""

from collections.abc import Mapping
from typing import Any

import jinja2
from markupsafe import Markup
from plotly.offline import get_plotlyjs

from paceline.checkpoint.storage import failing_as, folder_at
from paceline.report import charts
from paceline.report.summary import Summary
from paceline.report.wording import printable, show_moment, show_setting

_MOST_SETTINGS, _LONGEST_TEXT = 500, 600
_MOST_BARS = 64


def write_page(summary: Summary, location: str) -> str:
    """Returns where it is, without any password in a URL."""
    parent, slash, name = location.rpartition("/")
    folder, page = folder_at(parent + slash or "."), render_page(summary).encode()
    name = name or "report.html"
    with failing_as(f"Cannot write {folder}/{name}. Choose another file with --output"):
        folder.make()
        folder.write(name, [page])
    return f"{folder}/{name}"


def render_page(summary: Summary) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("paceline.report"),
        autoescape=True,
        finalize=lambda value: printable(value, _LONGEST_TEXT) if type(value) is str else value,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    with_numbers = [run for run in summary.runs if run.pairs]
    runs, latest = with_numbers[-charts.MOST_RUNS :], summary.latest
    notes = list(summary.notes)
    if len(runs) < len(with_numbers):
        notes.append(f"The curves are of the latest {len(runs)} of {len(with_numbers):,} runs.")
    if (names := len(charts.curve_names(runs))) > charts.MOST_CURVES:
        notes.append(f"The first {charts.MOST_CURVES} of {names:,} logged names have a chart.")
    return templates.get_template("page.html").render(
        summary=summary,
        notes=notes,
        made=show_moment(summary.now),
        split=_split(summary),
        history=charts.history_charts(latest.processes) if latest else [],
        curves=charts.curve_charts(runs),
        texts=list(reversed(summary.runs[-1].texts)) if summary.runs else [],
        settings={title: _rows(values) for title, values in _settings(summary).items() if values},
        plotly=Markup(get_plotlyjs()),
    )


def _split(summary: Summary) -> charts.Chart | None:
    """Of a large job, the processes that findings name and then the first. The table has them all."""
    blamed = {rank for finding in summary.findings for rank in finding.processes}
    chosen = sorted(summary.shown, key=lambda each: each.rank not in blamed)[:_MOST_BARS]
    if not chosen:
        return None
    chart = charts.split_chart(summary.split_title, sorted(chosen, key=lambda each: each.rank))
    is_cut = len(chosen) < len(summary.shown)
    return chart._replace(remark=f"{len(chosen)} of {len(summary.shown):,} processes") if is_cut else chart


def _settings(summary: Summary) -> dict[str, Mapping[str, Any]]:
    groups: dict[str, Mapping[str, Any]] = {"The script's config": summary.runs[-1].config if summary.runs else {}}
    if summary.latest is not None:
        first, processes = summary.latest.first, summary.latest.processes
        groups["The job"] = {
            "script": first.script,
            "hosts": ", ".join(dict.fromkeys(each.host for each in processes)),
            "devices": ", ".join(dict.fromkeys(each.device for each in processes)),
            "transport": first.transport,
            "num_workers": first.loader_workers,
        } | first.versions
        groups["Paceline's settings"] = first.settings
    return groups


def _rows(values: Mapping[str, Any]) -> list[tuple[str, str]]:
    rows = [(printable(name, 80), printable(show_setting(value), 200)) for name, value in values.items()]
    return (
        rows
        if len(rows) <= _MOST_SETTINGS
        else [*rows[:_MOST_SETTINGS], (f"and {len(rows) - _MOST_SETTINGS:,} more", "")]
    )
