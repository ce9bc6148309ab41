"""A board as one static page."""

import base64
import hashlib
import math
import re
from dataclasses import dataclass
from itertools import chain, repeat
from typing import Any

from tdahub.config.documents import to_yaml
from tdahub.errors import ConfigError
from tdahub.hub.repo import Repo
from tdahub.leaderboard.instructions import steps
from tdahub.leaderboard.views import View, views
from tdahub.results.escaping import one_line
from tdahub.results.glossary import TERMS
from tdahub.results.pages import environment

# Hides the tables before they are laid out, which with hundreds of entries takes seconds.
_BEFORE_LAYOUT = 'document.documentElement.className = "scripted";'
_LINK = re.compile(r"https?://[a-z0-9.-]+(:\d+)?(/[\w.~%/?#=&+:@-]*)?", re.IGNORECASE | re.ASCII)
# Beside crowded dots a name would seem to be another's, so names stand in a legend, by letter.
_LETTERS = "ABCDEFGHJKLM"
_SHORTEST = 1e-3  # seconds
_MOST_TICKS = 6


def render(document: dict[str, Any], *, beside_files: bool = False) -> str:
    """Return the page of a board's document. It loads nothing, and runs only its own script.

    A page that lies `beside_files`, in the folder of its board, links to them by their paths.
    """
    templates = environment("tdahub.leaderboard")
    templates.tests["link"] = _LINK.fullmatch
    scripts = [_BEFORE_LAYOUT, templates.get_template("board.js").render()]
    hashes = (base64.b64encode(hashlib.sha256(s.encode()).digest()).decode() for s in scripts)
    where = document["location"], document["install"], document["on_hub"]
    bench_id, table = next(iter(document["benchmarks"].items()))
    return templates.get_template("board.html").render(
        document=document,
        title=document["title"],
        views=views(document),
        cost_plots=cost_plots,
        flag_meaning=TERMS["flagged"],
        steps=steps(*where, bench_id, table["shape"]),
        beside_files=beside_files,
        scripts=scripts,
        script_hashes=list(hashes),
    )


def push(html: str, title: str, space_id: str, private: bool, token: str | None) -> None:
    """Make `html` the page of a static Space, which is private if the board is."""
    space = Repo(space_id, token, kind="space")
    space.prepare(private or None)
    head = space.resolve()
    listing, files = space.files(head), {"index.html": html.encode()}
    if "README.md" not in listing:
        metadata = to_yaml({"title": one_line(title), "sdk": "static"})
        files["README.md"] = f"---\n{metadata}---\n".encode()
    elif not re.search(rb"(?m)^sdk: *static", space.read(head, "README.md", listing["README.md"])):
        raise ConfigError(f"{space_id} is not a static Space. Name a new one for the page.")
    space.commit(files, "Render the leaderboard", parent=head)


@dataclass(frozen=True)
class Dot:
    row: dict[str, Any]
    letter: str  # only the first entries have one
    x: float
    y: float


@dataclass(frozen=True)
class CostPlot:
    """Score against seconds, in per cent from the left and the bottom, so that it fits any width.

    `levels` are by their class in CSS.
    """

    dots: list[Dot]
    x_ticks: dict[str, float]
    y_ticks: dict[str, float]
    levels: dict[str, tuple[str, float]]


def cost_plots(view: View) -> dict[str, CostPlot]:
    """Return a plot for each hardware on which several entries ran."""
    shared = {hardware: rows for hardware, rows in view.timed.items() if hardware and rows[1:]}
    return {hardware: _cost_plot(view, rows) for hardware, rows in shared.items()}


def _cost_plot(view: View, rows: list[dict[str, Any]]) -> CostPlot:
    powers = [math.log10(max(row["seconds"], _SHORTEST)) for row in rows]
    first = math.floor(min(powers))
    decades = max(math.ceil(max(powers)) - first, 1)

    def x(power: float) -> float:
        return round(100 * (power - first) / decades, 2)

    letters = chain(_LETTERS, repeat(""))
    ticks = range(first, first + decades + 1, math.ceil((decades + 1) / _MOST_TICKS))
    return CostPlot(
        [
            Dot(row, letter, x(power), view.place(row["score"]))
            for row, power, letter in zip(rows, powers, letters, strict=False)
        ],
        {f"{10.0**power:g}": x(power) for power in ticks},
        {f"{tick:g}": view.place(tick) for tick in _round_numbers(*view.span)},
        _levels(view),
    )


def _round_numbers(low: float, high: float) -> list[float]:
    least = (high - low) / _MOST_TICKS
    unit = 10.0 ** math.floor(math.log10(least))
    step = next(size * unit for size in (1, 2, 5, 10) if size * unit >= least)
    return [count * step for count in range(math.ceil(low / step), math.floor(high / step) + 1)]


def _levels(view: View) -> dict[str, tuple[str, float]]:
    levels = {}
    if view.ceiling is not None:
        levels["ceiling"] = "noise ceiling", view.place(view.ceiling)
    scored = [row for row in view.rows if row["baseline"]]
    if scored and view.kind != "diagnostic":
        best = max(scored, key=lambda row: row["score"])
        levels["best"] = f"best baseline, {best['name'].split()[0]}", view.place(best["score"])
    return levels
