"""Queries beside their highest and lowest training examples, as a figure."""

from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection

from tdahub.results.gallery import Example, Strip, hit_count, marks_in
from tdahub.results.plots import HIT, INK, MISS, MUTED, Plot, fitted, styled

Galleries = Mapping[str, Sequence[Strip]]

# In units of one example's side.
_STEP, _GROUP_GAP, _ROW, _HEADING = 1.12, 0.35, 1.5, 0.45
_INCHES = 0.55
# For text: the inches of a line, and how many characters it holds.
_LINE, _CHARACTERS = 0.15, 105
# By `Example.hit`: a sign, so that colour is never the only cue, and a colour.
_VERDICTS = {True: ("✓ ", HIT), False: ("✗ ", MISS), None: ("", MUTED)}
_PLANTED = " ◆"


def gallery_plot(galleries: Galleries) -> Plot:
    """One block for each explainer, one row for each query, with hits and misses marked."""
    first = next(iter(galleries.values()))[0]
    if first.prose:
        return _prose_plot(galleries)
    top = _STEP + _GROUP_GAP if first.query else 0
    bottom = top + len(first.top) * _STEP + _GROUP_GAP
    width = max(bottom + len(first.bottom) * _STEP + 0.1, 8)
    height = sum(2 * _HEADING + _ROW * len(strips) for strips in galleries.values()) + _HEADING
    what = "attribution" if first.query else "self-influence"
    headings = {0: "query", top: f"highest {what}", bottom: f"lowest {what}"}
    with styled(width * _INCHES, height * _INCHES) as figure:
        axes, placed, y = _canvas(figure, width, height), [], 0.0
        for name, strips in galleries.items():
            axes.text(0, y + 0.1, _heading(name, strips), va="top", weight="bold", color=INK)
            y += 2 * _HEADING
            for x, heading in headings.items():
                axes.text(x, y - 0.15, heading, size=7.5, color=MUTED)
            for strip in strips:
                groups = [(0, [strip.query] if strip.query else []), (top, strip.top)]
                for x, examples in [*groups, (bottom, strip.bottom)]:
                    placed += [(each, x + at * _STEP, y) for at, each in enumerate(examples)]
                y += _ROW
        for example, x, y in placed:
            _draw(axes, example, x, y)
        frames = PolyCollection(
            [[(x, y), (x + 1, y), (x + 1, y + 1), (x, y + 1)] for _, x, y in placed],
            facecolors="none",
            edgecolors=[_VERDICTS[example.hit][1] for example, *_ in placed],
            linewidths=[0.4 if example.hit is None else 1.8 for example, *_ in placed],
        )
        axes.add_collection(frames, autolim=False)
        axes.text(0, height - 0.15, _legend(galleries), size=7.5, color=INK)
    return figure


def _canvas(figure: Plot, width: float, height: float) -> Axes:
    """One set of axes that fills the figure: laying out hundreds of them would take seconds."""
    figure.set_layout_engine(None)
    axes = figure.add_axes((0, 0, 1, 1), xlim=(-0.01 * width, 0.99 * width), ylim=(height, 0))
    axes.set_axis_off()
    return axes


def _heading(name: str, strips: Sequence[Strip]) -> str:
    ties = " (with ties)" * any(strip.tied for strip in strips)
    return ": ".join(filter(None, [fitted(name, 36, 1) + ties, hit_count(strips)]))


def _legend(galleries: Galleries) -> str:
    strips = [strip for each in galleries.values() for strip in each]
    verdicts = (
        ["✓ hit: a row that should be found", "✗ miss: any other"] if hit_count(strips) else []
    )
    return "     ".join([*verdicts, *(f"{_PLANTED} {mark}" for mark in marks_in(strips))])


def _caption(example: Example) -> str:
    return _VERDICTS[example.hit][0] + fitted(example.label, 7, 1) + _PLANTED * example.planted


def _prose_plot(galleries: Galleries) -> Plot:
    """A line for each example, under its query. The lowest ones would make it too long to read."""
    lines: list[tuple[tuple[str, ...], dict[str, Any]]] = []
    for name, strips in galleries.items():
        lines.append(((_heading(name, strips),), {"weight": "bold", "color": INK}))
        for strip in strips:
            for example in filter(None, [strip.query, *strip.top]):
                asked = example is strip.query
                cells = (
                    "query" if asked else f"{example.attribution:.3g}",
                    _caption(example),
                    fitted(str(example.content), _CHARACTERS, 1),
                )
                color = INK if asked else _VERDICTS[example.hit][1]
                lines.append((cells, {"size": 7, "color": color}))
            lines.append(((), {}))
    lines.append(((_legend(galleries),), {"size": 7.5, "color": INK}))
    with styled(8, (len(lines) + 1) * _LINE) as figure:
        axes = _canvas(figure, 1, len(lines) + 1)
        for y, (texts, style) in enumerate(lines):
            for x, text in zip((0, 0.08, 0.16), texts, strict=False):
                axes.text(x, y + 0.5, text, va="top", **style)
    return figure


def _draw(axes: Axes, example: Example, x: float, y: float) -> None:
    if isinstance(example.content, str):
        axes.text(x + 0.05, y + 0.05, fitted(example.content, 12, 6), size=4.5, va="top")
    else:
        extent = (x, x + 1, y + 1, y)
        axes.imshow(example.content, "gray", vmin=0, vmax=255, interpolation="none", extent=extent)
    color = _VERDICTS[example.hit][1]
    axes.text(x + 0.5, y + 1.26, _caption(example), size=6.5, ha="center", color=color)
