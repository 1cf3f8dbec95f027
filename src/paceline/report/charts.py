"""The page's charts, as figures for plotly.js. Titles are the page's own HTML, and not the figures'."""

import html
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from paceline.report import stretches, thinning
from paceline.report.logs import Curve, Run
from paceline.report.stretches import Stretch
from paceline.report.timing import PHASES, Process
from paceline.report.wording import printable, show_number

PHASE_COLOURS = dict(zip(PHASES, ("#e69f00", "#3b7dd8", "#9467bd", "#c3c9d2", "#2aa88a", "#d1495b"), strict=True))
MOST_CURVES, MOST_RUNS, MOST_LINES = 200, 8, 8

_COLOURS = ("#3b7dd8", "#e69f00", "#2aa88a", "#9467bd", "#d1495b", "#56b4e9", "#8c6d4f", "#6b7480")
_ALARM = "#d1495b"
_MOST_BUCKETS, _BUCKETS_IN_ALL = 1000, 30_000  # a bucket is at most four points, of up to 30 bytes
_FEW_POINTS = 40
_SLICES = 60

Trace = dict[str, Any]


class Chart(NamedTuple):
    title: str
    remark: str
    traces: list[Trace]
    layout: dict[str, Any]
    height: int = 230


def _label(text: str) -> str:
    """plotly.js reads tags in a name, and decodes these entities."""
    return html.escape(printable(text, 40), quote=False)


def _numbers(values: Iterable[float], digits: int = 6) -> list[float | None]:
    return [float(f"{value:.{digits}g}") if math.isfinite(value) else None for value in values]


def _line(curve: Curve, name: str, colour: str, **more: Any) -> Trace:
    is_sparse = np.isfinite(curve.values).sum() <= _FEW_POINTS
    return {
        "x": _numbers(curve.steps, 15),
        "y": _numbers(curve.values),
        "name": _label(name),
        "mode": "lines+markers" if is_sparse else "lines",
        "line": {"color": colour, "width": 1.6},
        "marker": {"size": 5},
    } | more


def _axes(x: str, y: dict[str, Any] | None = None, **more: Any) -> dict[str, Any]:
    return {"xaxis": {"title": {"text": x}}, "yaxis": y or {}} | more


def curve_names(runs: Sequence[Run]) -> list[str]:
    return list(dict.fromkeys(name for run in reversed(runs) for name in run.pairs))


def curve_charts(runs: Sequence[Run]) -> list[Chart]:
    """One for each name, with a line for each run. The latest run has the first colour."""
    names = curve_names(runs)[:MOST_CURVES]
    lines = sum(name in run.pairs for name in names for run in runs)
    buckets = min(_MOST_BUCKETS, _BUCKETS_IN_ALL // max(lines, 1))
    return [_curve_chart(name, runs, buckets) for name in names]


def _curve_chart(name: str, runs: Sequence[Run], buckets: int) -> Chart:
    traces, shapes, remark = [], [], ""
    for number, (run, colour) in enumerate(zip(runs, reversed(_COLOURS[: len(runs)]), strict=True), 1):
        if name not in run.pairs:
            continue
        logged = run.curve(name)
        curve, label = thinning.by_step(logged), f"{number}. {run.project}" if len(runs) > 1 else run.project
        outline = thinning.extremes(curve, buckets)
        if len(outline.values) < len(curve.values):
            traces.append(_line(outline, label, colour, legendgroup=number, showlegend=False, opacity=0.35))
            mean = thinning.means(curve, min(buckets, _MOST_BUCKETS // 4))
            traces.append(_line(mean, label, colour, legendgroup=number, hovertemplate="mean %{y}"))
        else:
            traces.append(_line(curve, label, colour))
        for step in curve.steps[np.isnan(curve.values)][:1]:
            mark = {"color": _ALARM, "width": 1.5, "dash": "dot"}
            shapes.append({"type": "line", "x0": step, "x1": step, "yref": "paper", "y0": 0, "y1": 1, "line": mark})
        remark = f"{show_number(logged.values[-1])} at step {logged.steps[-1]:,.0f}"
    return Chart(name, remark, traces, _axes("step", shapes=shapes, showlegend=len(runs) > 1))


def split_chart(title: str, shown: Sequence[Stretch]) -> Chart:
    traces = [
        {
            "type": "bar",
            "orientation": "h",
            "name": phase,
            "y": [f"process {each.rank}" for each in shown],
            "x": (shares := [round(each.share(phase), 4) for each in shown]),
            "text": [f"{share:.0%}" if share >= 0.04 else "" for share in shares],
            "textposition": "inside",
            "insidetextanchor": "middle",
            "textangle": 0,
            "marker": {"color": colour},
            "hovertemplate": "%{y}: %{x:.1%}",
        }
        for phase, colour in PHASE_COLOURS.items()
    ]
    layout = {
        "barmode": "stack",
        "hovermode": "closest",
        "xaxis": {"tickformat": ".0%", "range": [0, 1], "fixedrange": True},
        "yaxis": {"autorange": "reversed", "showgrid": False, "fixedrange": True},
    }
    return Chart(title, "", traces, layout, 70 + len(shown) * (36 if len(shown) <= 8 else 18))


def _sliced(process: Process, names: Iterable[str], edges: np.ndarray) -> dict[str, np.ndarray]:
    """The totals between the edges. Intervals differ between processes, and are spread evenly over their length."""
    ends = np.append(0, process.column("end"))
    return {name: np.diff(np.interp(edges, ends, np.append(0, process.column(name).cumsum()))) for name in names}


def history_charts(processes: Sequence[Process]) -> list[Chart]:
    """Speed, phases and memory, from the start's beginning."""
    if not (processes := [each for each in processes if each.peak("end") > 0]):
        return []
    first, seconds = processes[0], max(each.peak("end") for each in processes)
    size, unit = (3600, "hours") if seconds > 3 * 3600 else (60, "minutes") if seconds > 3 * 60 else (1, "seconds")
    edges = np.linspace(0, seconds, min(_SLICES, len(first.intervals["end"])) + 1)
    middles, from_zero = (edges[1:] + edges[:-1]) / 2 / size, {"rangemode": "tozero"}

    counted = "steps" if first.total("steps") else "batches"
    speed = Curve(middles.round(4), _sliced(first, [counted], edges)[counted] / np.diff(edges))
    line = _line(speed, f"{counted}/s", _COLOURS[0])
    charts = [Chart(f"{counted.capitalize()} a second", "", [line], _axes(unit, from_zero, showlegend=False))]

    slices = [_sliced(each, PHASES, edges) for each in processes]
    totals = {phase: np.sum([each[phase] for each in slices], axis=0) for phase in PHASES}
    lengths = np.maximum(np.sum(list(totals.values()), axis=0), 1e-9)
    bars = [
        {"type": "bar", "name": phase, "x": _numbers(middles, 4), "y": _numbers(totals[phase] / lengths, 3)}
        | {"marker": {"color": colour}}
        for phase, colour in PHASE_COLOURS.items()
    ]
    percent = {"tickformat": ".0%", "range": [0, 1]}
    layout = _axes(unit, percent, barmode="stack", bargap=0, showlegend=False)
    charts.append(Chart("Phases over time", "all processes", bars, layout))

    for column, title in (("memory", "Peak memory"), ("device_memory", "Peak GPU memory")):
        if any(each.peak(column) for each in processes):
            charts.append(_memory_chart(processes, column, title, size, unit))
    return charts


def _memory_chart(processes: Sequence[Process], column: str, title: str, size: int, unit: str) -> Chart:
    largest = sorted(processes, key=lambda each: -each.peak(column))[:MOST_LINES]
    scale, suffix = (2**30, " GiB") if largest[0].peak(column) >= 2**31 else (2**20, " MiB")
    lines = []
    for process, colour in zip(sorted(largest, key=lambda each: each.process), _COLOURS, strict=False):
        columns = stretches.whole(process).columns
        curve = thinning.extremes(Curve((columns["end"] / size).round(4), columns[column] / scale), 256)
        lines.append(_line(curve, f"process {process.process}", colour, mode="lines"))
    remark = f"the {MOST_LINES} largest" if len(processes) > MOST_LINES else ""
    return Chart(title, remark, lines, _axes(unit, {"rangemode": "tozero", "ticksuffix": suffix}))
