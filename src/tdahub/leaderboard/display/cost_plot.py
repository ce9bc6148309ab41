"""Score against seconds, placed in per cent of the plot's sides so that it fits any width.

Names stand in a legend, by letter. Beside crowded dots, a name would seem to be another's.
"""

import math
from dataclasses import dataclass
from itertools import chain, repeat
from typing import Any

from tdahub.leaderboard.display.layout import View

_LETTERS = "ABCDEFGHJKLM"
_SHORTEST = 1e-3  # seconds
_MOST_TICKS = 6


@dataclass(frozen=True)
class Dot:
    row: dict[str, Any]
    letter: str  # only the first entries have one
    x: float
    y: float


@dataclass(frozen=True)
class CostPlot:
    """Places count from the left and from the bottom. `levels` are by their class in CSS."""

    dots: list[Dot]
    x_ticks: dict[str, float]
    y_ticks: dict[str, float]
    levels: dict[str, tuple[str, float]]


def cost_plot(view: View) -> CostPlot | None:
    rows = [row for row in view.rows if None not in (row["seconds"], row["score"])]
    if not rows:
        return None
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
    levels = (
        {} if view.ceiling is None else {"ceiling": ("noise ceiling", view.place(view.ceiling))}
    )
    scored = [row for row in view.rows if row["baseline"] and row["score"] is not None]
    if scored and view.kind != "diagnostic":
        best = max(scored, key=lambda row: row["score"])
        levels["best"] = f"best baseline, {best['name'].split()[0]}", view.place(best["score"])
    return levels
