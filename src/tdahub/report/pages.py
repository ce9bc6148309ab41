"""Self-contained HTML: no script, nothing to load, and every value escaped."""

import base64
import io
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined
from PIL import Image

from tdahub._version import __version__
from tdahub.report import exports, glossary, tables
from tdahub.report.escaping import one_line
from tdahub.report.records import Section

if TYPE_CHECKING:
    from tdahub.report.figure import Plot


def _data_url(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def _png_url(pixels: np.ndarray) -> str:
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "png")
    return _data_url("image/png", buffer.getvalue())


def _text_url(text: str) -> str:
    return _data_url("text/plain;charset=utf-8", text.encode())


def _svg_url(plot: "Plot") -> str:
    # As the source of an image, an SVG can neither run a script nor load anything.
    return _data_url("image/svg+xml", plot.encoded("svg", metadata={"Date": None}))


def environment(*packages: str) -> Environment:
    """Templates of this package and of `packages`, which may extend ``page.html``."""
    templates = Environment(
        loader=ChoiceLoader([PackageLoader(name) for name in (*packages, "tdahub.report")]),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters.update(
        one_line=one_line,
        value_text=tables.value_text,
        interval_text=tables.interval_text,
        png_url=_png_url,
        svg_url=_svg_url,
        text_url=_text_url,
    )
    templates.globals["version"] = __version__
    return templates


def table_html(table: tables.Table) -> str:
    """A table with its title and notes, for a notebook, whose own style applies."""
    return environment().get_template("fragment.html").render(table=table)


def report_html(sections: Sequence[Section]) -> str:
    """The whole report on one benchmark or several."""
    # Matplotlib is slow to import, and tables do not need it.
    from tdahub.report import gallery, plots

    several = len(sections) > 1
    return (
        environment()
        .get_template("report.html")
        .render(
            title=f"{len(sections)} benchmarks" if several else sections[0].scores.bench_id,
            overview=tables.overview_table([s.scores for s in sections]) if several else None,
            sections=sections,
            scores_table=tables.scores_table,
            exports=exports,
            glossary=glossary,
            plots=plots,
            gallery_plot=gallery.gallery_plot,
        )
    )
