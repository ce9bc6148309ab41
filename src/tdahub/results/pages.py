"""Self-contained HTML: no script, nothing to load, and every value escaped."""

import base64
import io
from typing import Any

import numpy as np
from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined
from PIL import Image

from tdahub._version import __version__
from tdahub.results import layout
from tdahub.results.escaping import one_line


def _data_url(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def _png_url(pixels: np.ndarray) -> str:
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "png")
    return _data_url("image/png", buffer.getvalue())


def _text_url(text: str) -> str:
    return _data_url("text/plain;charset=utf-8", text.encode())


def _svg_url(plot: Any) -> str:
    # As the source of an image, an SVG can neither run a script nor load anything.
    return _data_url("image/svg+xml", plot.encoded("svg", metadata={"Date": None}))


def environment(*packages: str) -> Environment:
    """Templates of this package and of `packages`, which may extend ``page.html``."""
    templates = Environment(
        loader=ChoiceLoader([PackageLoader(name) for name in (*packages, "tdahub.results")]),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters.update(
        one_line=one_line,
        number=layout.number,
        seconds=layout.seconds,
        pairs=layout.pairs,
        png_url=_png_url,
        svg_url=_svg_url,
        text_url=_text_url,
    )
    templates.globals["version"] = __version__
    return templates


def to_html(table: layout.Layout) -> str:
    """A table with its title and notes, for a notebook, whose own style applies."""
    return environment().get_template("fragment.html").render(table=table)
