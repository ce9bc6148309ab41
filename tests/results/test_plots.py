import io
from dataclasses import replace

import matplotlib
import numpy as np
import pytest

from tdahub.errors import MetricError
from tdahub.results.gallery import Example, Strip
from tdahub.results.gallery_plot import gallery_plot
from tdahub.results.plots import scores_plot
from tdahub.results.report import plot
from tdahub.results.standings import Standings
from tests.results.samples import result, standings, with_pictures


def test_scores_are_drawn_with_their_intervals_and_against_their_cost():
    left, right = plot(standings(), "scores").axes
    assert [tick.get_text() for tick in left.get_yticklabels()] == [
        "grad_dot",
        "tracin",
        "random †",
    ]
    assert [[0.8649, 0], [0.9451, 0]] in [line.get_xydata().tolist() for line in left.lines]
    assert [[2.5, 0.91234]] in [line.get_xydata().tolist() for line in right.lines]


def test_a_split_cost_gets_a_panel_for_the_set_up_and_one_for_a_query():
    timed = Standings([{"a": result([0.91234] * 2, setup_seconds=2, seconds_per_query=0.01)}])
    for narrow in (False, True):
        _, setup, query = scores_plot(timed, {}, narrow).axes
        points = [axes.lines[-1].get_xydata().tolist() for axes in (setup, query)]
        assert points == [[[2, 0.91234]], [[0.01, 0.91234]]]


def test_one_size_is_drawn_with_its_interval_beside_a_line_of_random_rows():
    removal = result([0.5, 0.7], (0.4, 0.8), metric="removal_fall")
    random = replace(removal.outputs["score"], values=np.array([0.1, 0.1]), interval=(0.0, 0.2))
    removal.outputs |= {"score@6": removal.outputs["score"], "random_removal@6": random}
    (axes,) = plot(Standings([{"a": removal}]), "curves").axes
    bar, band = (drawn.get_paths()[0].get_extents() for drawn in axes.collections)
    assert (bar.y0, bar.y1, band.y0, band.y1, band.width) == (0.4, 0.8, 0, 0.2, 1)
    assert axes.lines[1].get_xydata().tolist() == [[-0.5, 0.1], [0.5, 0.1]]
    assert axes.get_xlabel() == "top rows removed: 6"


def test_plots_mark_changed_code_as_tables_do_and_name_the_metric_in_words():
    changed = with_pictures(metric="detection_auc")
    changed.runs["tracin"][0].caveats = ["its code has changed"]
    drawn = plot(changed, "scores")
    assert drawn.axes[0].get_yticklabels()[1].get_text() == "tracin ‡"
    assert "‡ in doubt" in drawn.get_suptitle()
    assert drawn.axes[0].get_xlabel().startswith("area under the detection curve")
    legend = plot(changed, "detection").legends[0]
    assert legend.get_texts()[0].get_text() == "tracin ‡ (0.900)"


def test_a_drawn_gallery_counts_its_hits_and_keeps_images_upright():
    texts = [text.get_text() for text in plot(with_pictures(), "gallery").axes[0].texts]
    assert {"✓ 3 ◆", "✗ tracin", "tracin (with ties): 1 hit, 1 miss (at most 1 can hit)"} < {*texts}
    red_over_blue = np.array([[[255, 0, 0]], [[0, 0, 255]]], np.uint8)
    drawn = gallery_plot({"a": [Strip(None, [Example(red_over_blue, 0, "")], [])]})
    pixels = matplotlib.image.imread(io.BytesIO(drawn._repr_png_()))[..., :3]
    red, blue = ((pixels == colour / 255).all(2).nonzero()[0] for colour in red_over_blue[:, 0])
    assert red.max() < blue.min()


def test_nothing_to_draw_is_an_error():
    with pytest.raises(MetricError, match="No explainer has a score"):
        plot(Standings([{}], {"a": "too big"}), "scores")


def test_plots_save_for_a_paper_whatever_the_names_and_leave_settings_alone():
    before = dict(matplotlib.rcParams)
    sample = with_pictures("_a $\\frac{$")
    curve = plot(sample, "detection")
    assert curve.legends[0].get_texts()[0].get_text() == "_a $\\frac{$ (0.900)"
    for kind in ("scores", "detection", "scatter", "gallery"):
        assert b"/Type3" not in plot(sample, kind).encoded("pdf")
    assert curve._repr_png_().startswith(b"\x89PNG")
    assert dict(matplotlib.rcParams) == before
