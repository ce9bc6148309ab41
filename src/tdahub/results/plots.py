"""Scores with their intervals and cost, and each task's own curve or scatter.

A plot is None where its task has none. A `narrow` one fits a phone, with lettering of the same
size. Neither pyplot nor the caller's settings are touched.
"""

import io
import math
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from tdahub.errors import MetricError
from tdahub.results.escaping import one_line
from tdahub.results.gallery import Sample
from tdahub.results.glossary import CURVE_SIZES, metric_words
from tdahub.results.layout import number
from tdahub.results.result import BenchmarkResult
from tdahub.results.standings import Score, Standings
from tdahub.results.tables import is_cost_split, marks, scored_rows

Samples = Mapping[str, Sample]

INK, MUTED, ACCENT, HIT, MISS = "#1c2430", "#6f7885", "#0072b2", "#00805d", "#d55e00"
# Okabe and Ito's colours, which stay distinct under the common kinds of colour blindness.
PALETTE = [ACCENT, MISS, "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000"]
_STYLE: dict[Any, Any] = {
    "font.size": 8.5,
    "axes.titlesize": 9,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": MUTED,
    "axes.linewidth": 0.6,
    "axes.axisbelow": True,
    "grid.color": "#e6e9ed",
    "grid.linewidth": 0.6,
    "legend.frameon": False,
    "savefig.dpi": 200,
    # Merging a gallery's images into one takes seconds, and blurs them.
    "image.composite_image": False,
    # Names are text, never formulas.
    "text.parse_math": False,
    "text.usetex": False,
    # Publishers refuse Type 3 fonts.
    "pdf.fonttype": 42,
    "ps.fonttype": 42,
    "svg.hashsalt": "tdahub",
}
_MARKERS = "osD^vP"
_DASHES = ["-", (0, (5, 1.5)), "-."]
_NARROW = 3.6  # inches
_KEY = {"†": "trivial baseline", "‡": "in doubt, as the table's notes say"}


class Plot(Figure):
    """A figure that keeps its style when saved, and shows in a notebook without pyplot."""

    def savefig(self, *args: Any, **kwargs: Any) -> None:
        with rc_context(_STYLE):
            super().savefig(*args, **kwargs)

    def encoded(self, format: str, **options: Any) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format=format, **options)
        return buffer.getvalue()

    def _repr_png_(self) -> bytes:
        return self.encoded("png", dpi=120)


@contextmanager
def styled(width: float, height: float) -> Iterator[Plot]:
    """Yield a figure of this size in inches, to draw on inside the block."""
    with rc_context(_STYLE):
        yield Plot(figsize=(width, height), layout="constrained")


def fitted(text: str, width: int = 28, lines: int = 2) -> str:
    """Wrap a name so that it cannot crowd the plot out. Tables give it in full."""
    wrapped = textwrap.wrap(one_line(text), width)
    return "\n".join(wrapped[:lines]) + "…" * (len(wrapped) > lines)


def scores_plot(standings: Standings, samples: Samples, narrow: bool = False) -> Plot:
    """Scores with their intervals, and then score against each kind of cost."""
    names = [name for name in scored_rows(standings) if name in standings.merits]
    if not names:
        raise MetricError(
            f"No explainer has a score on {standings.title}, so nothing can be drawn."
        )
    scores, styles = [standings.score(name) for name in names], _styles(standings)
    metric = _quantity(standings.runs[names[0]][0])
    costs, height = _costs(standings, names), max(2.5, 1 + 0.27 * len(names))
    size = (_NARROW, height + 2.2 * len(costs)) if narrow else (5 + 2 * len(costs), height)
    with styled(*size) as figure:
        if narrow:  # Each in a figure of its own, so that only the first makes room for names.
            heights = [height, *[2.2] * len(costs)]
            parts = figure.subfigures(len(heights), squeeze=False, height_ratios=heights)
            first, *others = (part.subplots() for part in parts[:, 0])
        else:
            first, *others = figure.subplots(1, 1 + len(costs), squeeze=False)[0]
        for row, (name, score) in enumerate(zip(names, scores, strict=True)):
            # The marks of the first panel are the legend of the others.
            color, index = styles[name]
            style: dict[str, Any] = {"color": color, "marker": _MARKERS[index % 6], "ms": 4.5}
            ends = score.interval or ()
            first.plot(ends, [row] * len(ends), color=color)
            first.plot(score.value, row, **style)
            for axes, seconds in zip(others, costs.values(), strict=True):
                if cost := seconds[row]:
                    axes.plot([cost] * len(ends), ends, color=color, linewidth=1)
                    axes.plot(cost, score.value, **style)
        labels = [_name(standings, name, 18 if narrow else 28) for name in names]
        first.set_yticks(range(len(names)), labels)
        first.set_ylim(len(names) - 0.4, -0.6)
        first.tick_params(axis="y", length=0)
        first.grid()
        intervals = any(score.interval for score in scores)
        first.set_xlabel(fitted(metric, 30) + "\nwith 95 % interval" * intervals)
        for axes, (label, seconds) in zip(others, costs.items(), strict=True):
            axes.set(xlabel=f"{label} (log scale)", ylabel=fitted(metric, 26))
            _log_seconds(axes, list(filter(None, seconds)))
        _title(figure, standings, "" if standings.ranks else " (a diagnostic, never ranked)")
    return figure


def _quantity(result: BenchmarkResult) -> str:
    """Name the score on an axis. For selection, only the summary says whether it is accuracy."""
    if result.metric == "selection_quality":
        return result.measure.partition(" after ")[0].removeprefix("the ")
    return metric_words(result.metric or "")


def _costs(standings: Standings, names: list[str]) -> dict[str, list[float | None]]:
    """Return the kinds of cost that the table has, by their names in words."""
    kinds = {"seconds in all": "seconds"}
    if is_cost_split([standings]):
        kinds = {"seconds to set up": "setup_seconds", "seconds a query": "seconds_per_query"}
    costs = {label: [standings.cost(name, kind) for name in names] for label, kind in kinds.items()}
    least = min(2, len(names))  # One new method among stored ones has no time to compare with.
    return {label: seconds for label, seconds in costs.items() if sum(map(bool, seconds)) >= least}


def _log_seconds(axes: Axes, seconds: list[float]) -> None:
    low, high = min(seconds) / 2, max(seconds) * 2
    axes.set(xscale="log", xlim=(low, high))
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 3) if high < 30 * low else (1,), numticks=4))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.grid()


def detection_plot(standings: Standings, samples: Samples, narrow: bool = False) -> Plot | None:
    """How many flipped labels each explainer finds as rows are inspected in its order."""
    curves = {name: curve for name, sample in samples.items() if (curve := sample.detection())}
    if not curves:
        return None
    styles, flipped = _styles(standings), next(iter(curves.values()))[2]
    with styled(*_size_with_legend(len(curves) + 2, narrow)) as figure:
        axes = figure.subplots()
        lines: list[Line2D] = []
        for name, (inspected, found, _) in curves.items():
            color, index = styles[name]
            dashes: Any = _DASHES[(index if color == MUTED else index // len(PALETTE)) % 3]
            width = 0.9 if color == MUTED else 1.4
            on_top = 2 + 1 / (1 + len(lines))  # The better curve is drawn over the worse.
            lines += axes.plot(inspected, found, color=color, ls=dashes, lw=width, zorder=on_top)
        guide: dict[str, Any] = {"color": INK, "lw": 0.7, "zorder": 1}
        lines += axes.plot([0, flipped, 1], [0, 1, 1], ls="--", **guide)
        lines += axes.plot([0, 1], [0, 1], ls=":", **guide)
        axes.set(xlim=(0, 1), ylim=(0, 1.02))
        _title(figure, standings)
        axes.set_xlabel("share of training rows inspected, by self-influence")
        axes.set_ylabel("share of flipped labels found")
        axes.grid()
        labels = [_with_score(standings, name) for name in curves]
        _legend(figure, lines, [*labels, "best possible", "chance"], narrow)
    return figure


def curves_plot(standings: Standings, samples: Samples, narrow: bool = False) -> Plot | None:
    """Each explainer's score at each size, beside what the task compares it with.

    One size makes no curve, so then the explainers stand side by side, and the rest are levels.
    """
    if standings.first is None or standings.first.metric not in CURVE_SIZES:
        return None
    styles, names = _styles(standings), scored_rows(standings)
    shared = _curves(standings, names[0])  # But for the score, these are alike for all explainers.
    sizes, across = list(shared.pop("score")), CURVE_SIZES[standings.first.metric]
    with styled(*_size_with_legend(len(names) + 2, narrow)) as figure:
        axes = figure.subplots()
        lines, labels = [], [_with_score(standings, name) for name in names]
        for place, name in enumerate(names):
            color, index = styles[name]
            width = 0.9 if color == MUTED else 1.4
            style = {"color": color, "marker": _MARKERS[index % 6], "ms": 4, "lw": width}
            points = list(_curves(standings, name)["score"].values())
            lines.append(_curve(axes, sizes if sizes[1:] else [place], points, style))
        for key, by_size in shared.items():
            points, dotted = list(by_size.values()), {"color": INK, "lw": 0.8, "ls": ":"}
            if sizes[1:]:
                lines.append(_curve(axes, sizes, points, dotted))
            else:
                lines.append(_curve(axes, [-0.5, len(names) - 0.5], points * 2, dotted))
            labels.append(key.replace("_", " "))
        if "all_rows" in standings.first:
            whole = standings.score(names[0], "all_rows").value
            lines.append(axes.axhline(whole, color=INK, lw=0.8, ls="--"))
            labels.append("all rows")
        if sizes[1:]:
            axes.set_xticks(sizes, [f"{size:g}" for size in sizes])
        else:
            axes.set(xticks=[], xmargin=0)
            across += f": {sizes[0]:g}"
        axes.set(xlabel=across, ylabel=fitted(_quantity(standings.first), 40))
        axes.grid()
        _title(figure, standings)
        _legend(figure, lines, labels, narrow)
    return figure


def _curves(standings: Standings, name: str) -> dict[str, dict[float, Score]]:
    """Return the keys ``curve@x``, by curve and then by x."""
    curves: dict[str, dict[float, Score]] = {}
    for key in filter(standings.runs[name][0].is_on_curve, standings.keys(name)):
        curve, _, x = key.partition("@")
        if "_" not in x:  # else it is a reducer's
            curves.setdefault(curve, {})[float(x)] = standings.score(name, key)
    return curves


def _size_with_legend(lines: int, narrow: bool) -> tuple[float, float]:
    return (_NARROW, 3.2 + 0.2 * lines) if narrow else (6.5, max(3.2, 0.6 + 0.2 * lines))


def _legend(figure: Plot, lines: list[Line2D], labels: list[str], narrow: bool) -> None:
    figure.legend(lines, labels, loc="outside lower center" if narrow else "outside right center")


def _curve(
    axes: Axes, sizes: Sequence[float], points: list[Score], style: dict[str, Any]
) -> Line2D:
    """Draw `points` with their intervals: as a band, or for one point as a bar."""
    ends = np.array([point.interval or [point.value] * 2 for point in points])
    if len(points) > 1:
        axes.fill_between(sizes, *ends.T, color=style["color"], alpha=0.1, lw=0)
    else:
        axes.vlines(sizes, *ends.T, color=style["color"], lw=style["lw"])
    return axes.plot(sizes, [point.value for point in points], **style)[0]


def scatter_plot(standings: Standings, samples: Samples, narrow: bool = False) -> Plot | None:
    """A panel for each explainer: what it predicts of each subset, against what was measured."""
    panels = {name: points for name, sample in samples.items() if (points := sample.scatter())}
    if not panels:
        return None
    rows = math.ceil(len(panels) / (2 if narrow else 4))
    columns = math.ceil(len(panels) / rows)
    with styled(max(_NARROW, 1.75 * columns), 0.7 + 1.85 * rows) as figure:
        grid = figure.subplots(rows, columns, squeeze=False).ravel()
        reach = 1.05 * max(2, *(np.abs([x, y]).max() for x, y, _ in panels.values()))
        for axes, (name, (x, y, _)) in zip(grid, panels.items(), strict=False):
            axes.axline((0, 0), slope=1, color=MUTED, lw=0.6, ls=":")
            alpha = float(np.clip(200 / len(x), 0.08, 0.6))
            axes.scatter(x, y, s=5, c=ACCENT, alpha=alpha, lw=0, rasterized=True)
            axes.set(xlim=(-reach, reach), ylim=(-reach, reach), aspect="equal")
            axes.locator_params(nbins=5, integer=True, steps=[1, 2, 5, 10])
            axes.set_title(_with_score(standings, name, 18, "\nscore {}"), size=8.5)
        for axes in grid[len(panels) :]:
            axes.remove()
        _title(figure, standings)
        predicted, measured = next(iter(panels.values()))[2]
        figure.supxlabel(f"{predicted} (standardised)", size=8.5)
        figure.supylabel(f"{measured}\n(standardised)", size=8.5, ma="center")
    return figure


def _title(figure: Plot, standings: Standings, remark: str = "") -> None:
    """Name the benchmark, and explain the marks that follow some names."""
    used = "".join(marks(standings, name) for name in standings.runs)
    key = "   ".join(f"{mark} {meaning}" for mark, meaning in _KEY.items() if mark in used)
    width = int(13 * figure.get_figwidth())
    lines = [fitted(text, width) for text in (standings.title + remark, key) if text]
    figure.suptitle("\n".join(lines), x=0.01, ha="left", size=9)


def _name(standings: Standings, name: str, width: int) -> str:
    return fitted(name, width) + marks(standings, name)


def _styles(standings: Standings) -> dict[str, tuple[str, int]]:
    """A colour and a number for each name, the same in every plot whatever the ranking."""
    baselines = standings.baselines
    names = sorted([*standings.runs, *standings.refusals], key=lambda n: (n in baselines, n))
    return {
        name: (MUTED if name in baselines else PALETTE[index % len(PALETTE)], index)
        for index, name in enumerate(names)
    }


def _with_score(standings: Standings, name: str, width: int = 28, form: str = " ({})") -> str:
    score = form.format(number(standings.score(name).value)) if name in standings.merits else ""
    return _name(standings, name, width) + score
