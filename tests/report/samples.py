"""Records with every kind of content, under names that a test chooses."""

from dataclasses import replace

import numpy as np

from tdahub.report.records import (
    Audited,
    Detection,
    Entry,
    Estimate,
    Example,
    Scatter,
    Scores,
    Section,
    Series,
    Strip,
)


def scores(text="tracin", **changes):
    """Four entries; `text` is a name, a metric's key and a refusal's reason."""
    entries = [
        Entry("grad_dot", {"score": Estimate(0.91234, (0.8649, 0.9451))}, 2.5, 1),
        Entry(
            text,
            {"score": Estimate(0.9, (0.85, 0.93)), text: Estimate(12345.6)},
            0.4,
            1,
            Estimate(-0.01234, (-0.04, 0.02)),
        ),
        Entry(
            "random",
            {"score": Estimate(-0.002, (-0.021, 0.013))},
            0.01,
            3,
            Estimate(-0.91434, (-0.95, -0.87)),
            baseline=True,
        ),
        Entry("ekfac", refusal=f"no layer in {text}"),
    ]
    base = Scores("digits", "task", "class", "hits", True, entries, "200 test queries", "ab" * 32)
    return replace(base, **changes)


def section(text="tracin"):
    rng = np.random.default_rng(0)
    image = rng.integers(256, size=(8, 8), dtype=np.uint8)
    top = [
        Example(image, 7, "3", 1.5, planted=True, hit=True),
        Example(text, 8, text, 0.5, hit=False),
    ]
    bottom = [Example(np.stack([image] * 3, -1), 9, "1", -2.0)]
    x = np.linspace(0, 1, 20)
    return Section(
        scores(text, bench_id=text, label=text, measure=text, audit=Audited(False, text)),
        Detection([Series(text, x, x**0.2), Series("random", x, x)], 0.1),
        Scatter([Series(name, *rng.normal(size=(2, 50))) for name in (text, "random")], "x", "y"),
        {text: [Strip(Example(image, 0, "3"), top, bottom, tied=True, relevant=1)]},
        f"A box on {text}.",
    )
