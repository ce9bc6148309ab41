"""The look of every plot. Neither pyplot nor the caller's settings are touched."""

import io
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure

from tdahub.report.escaping import one_line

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
