"""Scores with their intervals and cost, and each task's own curve or scatter.

A `narrow` plot fits a phone, with lettering of the same size.
"""

import math
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from tdahub.errors import MetricError
from tdahub.report.figure import ACCENT, INK, MUTED, PALETTE, Plot, fitted, styled
from tdahub.report.glossary import metric_words
from tdahub.report.records import Detection, Entry, Estimate, Scatter, Scores
from tdahub.report.tables import number

_MARKERS = "osD^vP"
_DASHES = ["-", (0, (5, 1.5)), "-."]
_NARROW = 3.6  # inches
_KEY = {"†": "trivial baseline", "‡": "in doubt, as the table's notes say"}


def scores_plot(scores: Scores, narrow: bool = False) -> Plot:
    """Scores with their intervals, and then score against each kind of cost."""
    scored = [(entry, entry.score) for entry in scores.entries if entry.score]
    if not scored:
        raise MetricError(
            f"No explainer has a score on {scores.bench_id}, so nothing can be drawn."
        )
    metric, styles = metric_words(scores.metric), _styles(scores)
    costs, height = _costs([entry for entry, _ in scored]), max(2.5, 1 + 0.27 * len(scored))
    size = (_NARROW, height + 2.2 * len(costs)) if narrow else (5 + 2 * len(costs), height)
    with styled(*size) as figure:
        if narrow:  # Each in a figure of its own, so that only the first makes room for names.
            heights = [height, *[2.2] * len(costs)]
            parts = figure.subfigures(len(heights), squeeze=False, height_ratios=heights)
            first, *others = (part.subplots() for part in parts[:, 0])
        else:
            first, *others = figure.subplots(1, 1 + len(costs), squeeze=False)[0]
        for row, (entry, score) in enumerate(scored):
            # The marks of the first panel are the legend of the others.
            color, index = styles[entry.name]
            style: dict[str, Any] = {"color": color, "marker": _MARKERS[index % 6], "ms": 4.5}
            ends = score.interval or ()
            first.plot(ends, [row] * len(ends), color=color)
            first.plot(score.value, row, **style)
            for axes, seconds in zip(others, costs.values(), strict=True):
                if cost := seconds[row]:
                    axes.plot([cost] * len(ends), ends, color=color, linewidth=1)
                    axes.plot(cost, score.value, **style)
        labels = [_name(entry, 18 if narrow else 28) for entry, _ in scored]
        first.set_yticks(range(len(scored)), labels)
        first.set_ylim(len(scored) - 0.4, -0.6)
        first.tick_params(axis="y", length=0)
        first.grid()
        intervals = any(score.interval for _, score in scored)
        first.set_xlabel(fitted(metric, 30) + "\nwith 95 % interval" * intervals)
        for axes, (label, seconds) in zip(others, costs.items(), strict=True):
            axes.set(xlabel=f"{label} (log scale)", ylabel=fitted(metric, 26))
            _log_seconds(axes, list(filter(None, seconds)))
        title = scores.bench_id + ("" if scores.ranked else " (a diagnostic, never ranked)")
        _title(figure, scores, title)
    return figure


def _costs(entries: list[Entry]) -> dict[str, list[float | None]]:
    """Return the kinds of cost that a table of `entries` has, by their names in words."""
    costs = {"seconds in all": [entry.seconds for entry in entries]}
    if any(entry.setup_seconds for entry in entries):
        costs = {
            "seconds to set up": [entry.setup_seconds for entry in entries],
            "seconds a query": [entry.seconds_per_query for entry in entries],
        }
    return {label: seconds for label, seconds in costs.items() if any(seconds)}


def _log_seconds(axes: Axes, seconds: list[float]) -> None:
    low, high = min(seconds) / 2, max(seconds) * 2
    axes.set(xscale="log", xlim=(low, high))
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 3) if high < 30 * low else (1,), numticks=4))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.grid()


def detection_plot(scores: Scores, detection: Detection, narrow: bool = False) -> Plot:
    """How many flipped labels each explainer finds as rows are inspected in its order."""
    styles = _styles(scores)
    with styled(*_size_with_legend(len(detection.curves) + 2, narrow)) as figure:
        axes = figure.subplots()
        lines: list[Line2D] = []
        labels = []
        for curve in detection.curves:
            color, index = styles[curve.name]
            dashes = _DASHES[(index if color == MUTED else index // len(PALETTE)) % 3]
            style: dict[str, Any] = {
                "color": color,
                "ls": dashes,
                "lw": 0.9 if color == MUTED else 1.4,
            }
            # The better curve is drawn over the worse.
            lines += axes.plot(curve.x, curve.y, zorder=2 + 1 / (1 + len(lines)), **style)
            labels.append(_with_score(scores, curve.name))
        guide: dict[str, Any] = {"color": INK, "lw": 0.7, "zorder": 1}
        lines += axes.plot([0, detection.flipped_share, 1], [0, 1, 1], ls="--", **guide)
        lines += axes.plot([0, 1], [0, 1], ls=":", **guide)
        axes.set(xlim=(0, 1), ylim=(0, 1.02))
        _title(figure, scores, scores.bench_id)
        axes.set_xlabel("share of training rows inspected, by self-influence")
        axes.set_ylabel("share of flipped labels found")
        axes.grid()
        _legend(figure, lines, [*labels, "best possible", "chance"], narrow)
    return figure


def curves_plot(scores: Scores, narrow: bool = False) -> Plot:
    """Each explainer's score at each size, beside what the task compares it with."""
    styles, entries = _styles(scores), [entry for entry in scores.entries if entry.curves]
    with styled(*_size_with_legend(len(entries) + 2, narrow)) as figure:
        axes = figure.subplots()
        lines, labels = [], []
        for entry in entries:
            color, index = styles[entry.name]
            style = {"color": color, "marker": _MARKERS[index % 6], "ms": 4}
            lines.append(
                _curve(axes, entry.curves["score"], style | {"lw": 1.4 - entry.baseline / 2})
            )
            labels.append(_with_score(scores, entry.name))
        # These do not depend on the explainer.
        for key in entries[0].curves.keys() - {"score"}:
            lines.append(_curve(axes, entries[0].curves[key], {"color": INK, "lw": 0.8, "ls": ":"}))
            labels.append(key.replace("_", " "))
        if whole := entries[0].values.get("all_rows"):
            lines.append(axes.axhline(whole.value, color=INK, lw=0.8, ls="--"))
            labels.append("all rows")
        sizes = list(entries[0].curves["score"])
        axes.set_xticks(sizes, [f"{size:g}" for size in sizes])
        axes.set(**dict(zip(("xlabel", "ylabel"), scores.axes or (), strict=False)))
        axes.grid()
        _title(figure, scores, scores.bench_id)
        _legend(figure, lines, labels, narrow)
    return figure


def _size_with_legend(lines: int, narrow: bool) -> tuple[float, float]:
    return (_NARROW, 3.2 + 0.2 * lines) if narrow else (6.5, max(3.2, 0.6 + 0.2 * lines))


def _legend(figure: Plot, lines: list[Line2D], labels: list[str], narrow: bool) -> None:
    figure.legend(lines, labels, loc="outside lower center" if narrow else "outside right center")


def _curve(axes: Axes, points: dict[float, Estimate], style: dict[str, Any]) -> Line2D:
    ends = np.array([point.interval or [point.value] * 2 for point in points.values()])
    axes.fill_between(list(points), *ends.T, color=style["color"], alpha=0.1, lw=0)
    return axes.plot(list(points), [point.value for point in points.values()], **style)[0]


def scatter_plot(scores: Scores, drawn: Scatter, narrow: bool = False) -> Plot:
    """A panel for each explainer: what it predicts of each subset, against what was measured."""
    scatter = drawn.panels
    rows = math.ceil(len(scatter) / (2 if narrow else 4))
    columns = math.ceil(len(scatter) / rows)
    with styled(max(_NARROW, 1.75 * columns), 0.7 + 1.85 * rows) as figure:
        grid = figure.subplots(rows, columns, squeeze=False).ravel()
        reach = 1.05 * max(2, *(np.abs([series.x, series.y]).max() for series in scatter))
        for axes, series in zip(grid, scatter, strict=False):
            axes.axline((0, 0), slope=1, color=MUTED, lw=0.6, ls=":")
            alpha = float(np.clip(200 / len(series.x), 0.08, 0.6))
            axes.scatter(series.x, series.y, s=5, c=ACCENT, alpha=alpha, lw=0, rasterized=True)
            axes.set(xlim=(-reach, reach), ylim=(-reach, reach), aspect="equal")
            axes.locator_params(nbins=5, integer=True, steps=[1, 2, 5, 10])
            axes.set_title(_with_score(scores, series.name, 18, "\nscore {}"), size=8.5)
        for axes in grid[len(scatter) :]:
            axes.remove()
        _title(figure, scores, scores.bench_id)
        figure.supxlabel(f"{drawn.predicted} (standardised)", size=8.5)
        figure.supylabel(f"{drawn.measured}\n(standardised)", size=8.5, ma="center")
    return figure


def _title(figure: Plot, scores: Scores, title: str) -> None:
    """Name the benchmark, and explain the marks that follow some names."""
    marks = "".join(_marks(entry) for entry in scores.entries if entry.values)
    key = "   ".join(f"{mark} {meaning}" for mark, meaning in _KEY.items() if mark in marks)
    width = int(13 * figure.get_figwidth())
    lines = [fitted(text, width) for text in (title, key) if text]
    figure.suptitle("\n".join(lines), x=0.01, ha="left", size=9)


def _marks(entry: Entry) -> str:
    return " †" * entry.baseline + " ‡" * bool(entry.caveats)


def _name(entry: Entry, width: int) -> str:
    return fitted(entry.name, width) + _marks(entry)


def _styles(scores: Scores) -> dict[str, tuple[str, int]]:
    """A colour and a number for each name, the same in every plot whatever the ranking."""
    ordered = sorted(scores.entries, key=lambda entry: (entry.baseline, entry.name))
    return {
        entry.name: (MUTED if entry.baseline else PALETTE[index % len(PALETTE)], index)
        for index, entry in enumerate(ordered)
    }


def _with_score(scores: Scores, name: str, width: int = 28, form: str = " ({})") -> str:
    entry = next((entry for entry in scores.entries if entry.name == name), Entry(name))
    return _name(entry, width) + (form.format(number(entry.score.value)) if entry.score else "")
