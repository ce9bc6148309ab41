"""The report on one benchmark or several, and each of its plots by name."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from tdahub.errors import ConfigError, suggest
from tdahub.results import gallery, glossary, layout, tables
from tdahub.results.gallery import Sample, Strip
from tdahub.results.pages import environment
from tdahub.results.standings import Standings

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_KINDS = ("scores", "detection", "scatter", "curves", "gallery")
_TASKS = {
    "detection": "mislabeling_detection",
    "scatter": "linear_datamodeling and leave_one_out",
    "curves": "removal and selection",
}


def samples(standings: Standings) -> dict[str, Sample]:
    """Return the attributions that results still hold, in the order of the table."""
    found = ((name, standings.runs[name][0]._sample) for name in tables.scored_rows(standings))
    return {name: sample for name, sample in found if sample}


def galleries(standings: Standings) -> dict[str, list[Strip]]:
    """Return strips for each explainer. Baselines have them only where nothing else ran."""
    shown = samples(standings)
    names = [name for name in shown if name not in standings.baselines] or shown
    return {name: shown[name].strips() for name in names}


def report_html(columns: Sequence[Standings]) -> str:
    # Matplotlib is slow to import, and tables do not need it.
    from tdahub.results import gallery_plot, plots

    several = len(columns) > 1
    template = environment().get_template("report.html")
    return template.render(
        title=f"{len(columns)} benchmarks" if several else columns[0].title,
        overview=tables.overview_table(columns) if several else None,
        columns=columns,
        samples_of=samples,
        galleries_of=galleries,
        gallery_plot=gallery_plot.gallery_plot,
        gallery=gallery,
        glossary=glossary,
        layout=layout,
        plots=plots,
        tables=tables,
    )


def plot(standings: Standings, kind: str) -> "Figure":
    from tdahub.results import gallery_plot, plots

    if kind not in _KINDS:
        raise ConfigError(f"There is no plot of the kind {kind!r}. {suggest(kind, _KINDS)}")
    shown = samples(standings)
    if kind == "scores":
        return plots.scores_plot(standings, shown)
    if kind != "curves" and not shown:
        raise ConfigError(
            f"The {kind} plot needs attributions, which results read from JSON or sent from "
            "another process do not hold. Run compare again; use_cached_expl=True makes it quick."
        )
    if kind == "gallery":
        return gallery_plot.gallery_plot(galleries(standings))
    if (figure := getattr(plots, f"{kind}_plot")(standings, shown)) is None:
        raise ConfigError(f"The {kind} plot is for {_TASKS[kind]}, and not for {standings.title}.")
    return figure
