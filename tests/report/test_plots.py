import io
from dataclasses import replace

import matplotlib
import numpy as np
import pytest

from tdahub.errors import MetricError
from tdahub.report.gallery import gallery_plot
from tdahub.report.plots import detection_plot, scatter_plot, scores_plot
from tdahub.report.records import Entry, Example, Strip
from tests.report.samples import scores, section


def test_scores_are_drawn_with_their_intervals_and_against_their_cost():
    left, right = scores_plot(scores()).axes
    assert [tick.get_text() for tick in left.get_yticklabels()] == [
        "grad_dot",
        "tracin",
        "random †",
    ]
    assert [[0.8649, 0], [0.9451, 0]] in [line.get_xydata().tolist() for line in left.lines]
    assert [[2.5, 0.91234]] in [line.get_xydata().tolist() for line in right.lines]


def test_a_split_cost_gets_a_panel_for_the_set_up_and_one_for_a_query():
    entries = [replace(scores().entries[0], setup_seconds=2, seconds_per_query=0.01)]
    for narrow in (False, True):
        _, setup, query = scores_plot(scores(entries=entries), narrow).axes
        points = [axes.lines[-1].get_xydata().tolist() for axes in (setup, query)]
        assert points == [[[2, 0.91234]], [[0.01, 0.91234]]]


def test_plots_mark_changed_code_as_tables_do_and_name_the_metric_in_words():
    sample = section()
    first, second, *rest = sample.scores.entries
    stale = replace(second, caveats=("its code has changed",))
    changed = replace(sample.scores, entries=[first, stale, *rest], metric="detection_auc")
    plot = scores_plot(changed)
    assert plot.axes[0].get_yticklabels()[1].get_text() == "tracin ‡"
    assert "‡ in doubt" in plot.get_suptitle()
    assert plot.axes[0].get_xlabel().startswith("area under the detection curve")
    legend = detection_plot(changed, sample.detection).legends[0]
    assert legend.get_texts()[0].get_text() == "tracin ‡ (0.900)"


def test_a_drawn_gallery_counts_its_hits_and_keeps_images_upright():
    texts = [text.get_text() for text in gallery_plot(section().galleries).axes[0].texts]
    assert {"✓ 3 ◆", "✗ tracin", "tracin (with ties): 1 hit, 1 miss (at most 1 can hit)"} < {*texts}
    red_over_blue = np.array([[[255, 0, 0]], [[0, 0, 255]]], np.uint8)
    plot = gallery_plot({"a": [Strip(None, [Example(red_over_blue, 0, "")], [])]})
    pixels = matplotlib.image.imread(io.BytesIO(plot._repr_png_()))[..., :3]
    red, blue = ((pixels == colour / 255).all(2).nonzero()[0] for colour in red_over_blue[:, 0])
    assert red.max() < blue.min()


def test_nothing_to_draw_is_an_error():
    with pytest.raises(MetricError, match="No explainer has a score"):
        scores_plot(scores(entries=[Entry("a", refusal="too big")]))


def test_plots_save_for_a_paper_whatever_the_names_and_leave_settings_alone():
    before = dict(matplotlib.rcParams)
    sample = section("_a $\\frac{$")
    curve = detection_plot(sample.scores, sample.detection)
    assert curve.legends[0].get_texts()[0].get_text() == "_a $\\frac{$ (0.900)"
    scatter = scatter_plot(sample.scores, sample.scatter)
    for plot in (scores_plot(sample.scores), curve, scatter, gallery_plot(sample.galleries)):
        assert b"/Type3" not in plot.encoded("pdf")
    assert curve._repr_png_().startswith(b"\x89PNG")
    assert dict(matplotlib.rcParams) == before
