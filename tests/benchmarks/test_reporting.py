import csv
import io
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.stats import spearmanr

from tdahub.benchmarks import Benchmark, Comparison, comparison_table
from tdahub.errors import ConfigError, ExplainerError, IntegrityError
from tdahub.explainers import GradDot, SameLabel, Similarity
from tdahub.results import report
from tests.browser import HOSTILE, browser, visit  # noqa: F401


class Refuses:
    def __init__(self, model, train_dataset):
        raise ExplainerError(HOSTILE)


@pytest.fixture(scope="module")
def compared(digits):
    methods = {"similarity": Similarity, "grad_dot": GradDot, "refuses": Refuses}
    return cache(lambda task: digits(task).compare(methods, max_eval_n=8))


def samples(comparison):
    return report.samples(comparison._standings)


def test_a_table_of_several_benchmarks_says_where_each_argument_was_used_and_tuned(
    digits, tmp_path
):
    first, second = digits("class_detection"), digits("shortcut_detection")
    results = [
        first.tune(Similarity, {"batch_size": [50, 60]}, max_eval_n=8),
        second.evaluate(Similarity, {"batch_size": 70}, max_eval_n=8),
    ]
    columns = [Comparison({"ours": result}) for result in results]
    text = comparison_table(iter(columns), path=tmp_path / "table.md")
    assert (tmp_path / "table.md").read_text(encoding="utf-8") == text
    (row,) = [line for line in text.splitlines() if line.startswith("| ours")]
    assert all(f"{result['score']:.3f}" in row for result in results)
    assert "ours: batch_size=50, the best of 2 on the tune split (on class)." in text
    assert "ours: batch_size=70 (on shortcut)." in text
    for wrong in ([], results, columns[0]):
        with pytest.raises(ConfigError, match="a Comparison for each benchmark"):
            comparison_table(wrong)
    with pytest.raises(ConfigError, match="no table format .tex."):
        comparison_table(columns, "tex")


def test_the_csv_holds_the_numbers_of_the_comparison(compared, tmp_path):
    comparison = compared("shortcut_detection")
    text = comparison.to_csv(tmp_path / "new" / "scores.csv")
    assert (tmp_path / "new" / "scores.csv").read_text() == text
    leader, *others, refused = csv.DictReader(io.StringIO(text))
    assert [row["explainer"] for row in [leader, *others]] == list(comparison.ranks)
    for row in others:
        result = comparison.results[row["explainer"]]
        ends = ("", "_low", "_high")
        assert [float(row[f"score{end}"]) for end in ends] == [result["score"], *result.ci["score"]]
        gap = tuple(float(row[f"gap_to_first{end}"]) for end in ends)
        assert gap == comparison.difference(row["explainer"], leader["explainer"])
    assert refused["refusal"] == HOSTILE


def test_the_area_under_each_drawn_curve_is_its_score(compared):
    comparison = compared("mislabeling_detection")
    assert samples(comparison).keys() == comparison.results.keys()
    for name, sample in samples(comparison).items():
        inspected, found, flipped = sample.detection()
        assert flipped == pytest.approx(0.1)
        area = np.trapezoid(found, inspected)
        assert area == pytest.approx(comparison.results[name]["score"], abs=1e-3)


def test_the_scatter_has_each_querys_correlation(compared):
    comparison = compared("linear_datamodeling")
    predicted, measured, _ = samples(comparison)["grad_dot"].scatter()
    pairs = zip(predicted.reshape(8, -1), measured.reshape(8, -1), strict=True)
    expected = comparison.results["grad_dot"].per_query["score"].tolist()
    assert [spearmanr(x, y).statistic for x, y in pairs] == pytest.approx(expected, abs=1e-6)


def test_the_gallery_shows_the_extreme_rows_and_marks_the_planted(compared, digits):
    bench = digits("shortcut_detection")
    queries, train = bench.queries(4), bench.train_dataset
    rows = GradDot(bench.model, train).explain(queries.inputs, queries.targets)
    strips = samples(compared("shortcut_detection"))["grad_dot"].strips()
    assert [strip.query.row for strip in strips] == queries.ids.tolist()
    for strip, row in zip(strips, rows, strict=True):
        order = row.argsort(descending=True).tolist()
        shown = [*strip.top, *strip.bottom]
        assert [example.row for example in shown] == order[:5] + order[-5:]
        for example in shown:
            assert example.planted == (example.row in train.transform_indices)
            assert example.content == pytest.approx(
                255 * train[example.row][0][0].numpy(), abs=0.51
            )


@pytest.mark.parametrize("task", ["mislabeling_detection", "mixed_datasets", "shortcut_detection"])
def test_captions_give_the_label_trained_on_and_an_arrow_only_if_it_changed(compared, digits, task):
    for strips in report.galleries(compared(task)._standings).values():
        for example in [*strips[0].top, *strips[0].bottom]:
            before, _, label = example.label.rpartition("→")
            assert int(label) == digits(task).train_dataset[example.row][1]
            assert bool(before) == (example.planted and task == "mislabeling_detection")


def test_a_hit_is_a_highest_row_that_the_truth_wants_for_that_query(compared, digits):
    bench, found = digits("class_detection"), samples(compared("class_detection"))
    labels = bench.train_dataset.labels
    strips = found["random"].strips()
    for strip, label in zip(strips, bench.queries(4).labels, strict=True):
        assert [each.hit for each in strip.top] == [labels[each.row] == label for each in strip.top]
        assert ({each.hit for each in strip.bottom}, strip.relevant) == (
            {None},
            sum(labels == label),
        )
    strips = samples(compared("linear_datamodeling"))["grad_dot"].strips()
    assert {each.hit for each in strips[0].top} == {None}


def test_the_gallery_owns_up_to_ties_and_calls_no_merged_class_planted(compared):
    found = samples(compared("subclass_detection"))
    assert found["same_label"].strips()[0].tied
    strips = found["grad_dot"].strips()
    assert "random" not in report.galleries(compared("subclass_detection")._standings)
    assert not any(strip.tied or example.planted for strip in strips for example in strip.top)


def test_a_report_of_real_results_opens_offline_with_hostile_names(digits, visit, tmp_path):  # noqa: F811
    methods = {HOSTILE: GradDot, "refuses": Refuses}
    digits("mislabeling_detection").compare(methods).to_html(tmp_path / "report.html")
    seen = visit(tmp_path / "report.html")
    assert seen.page.locator("tbody th").first.inner_text() == HOSTILE
    assert seen.page.locator(".reason").inner_text() == f"refused: {HOSTILE}"
    assert seen.page.get_by_alt_text("Detection curve").is_visible()
    assert seen.page.locator(".planted").count() > 0
    assert (seen.requests, seen.problems, seen.page.locator("script").count()) == ([], [], 0)


def test_results_from_json_keep_their_table_and_say_why_pictures_are_gone(compared, tmp_path):
    comparison = compared("shortcut_detection")
    comparison.to_json(tmp_path / "saved.json")
    read = Comparison.from_json(tmp_path / "saved.json")
    assert read.to_markdown() == comparison.to_markdown()
    with pytest.raises(ConfigError, match="needs attributions"):
        read.plot("gallery")


def test_a_plot_of_the_wrong_kind_and_an_unwritable_file_are_clear_errors(compared, tmp_path):
    comparison = compared("shortcut_detection")
    with pytest.raises(ConfigError, match="Did you mean 'gallery'"):
        comparison.plot("galery")
    with pytest.raises(ConfigError, match="is for linear_datamodeling"):
        comparison.plot("scatter")
    with pytest.raises(IntegrityError, match="Cannot write"):
        comparison.to_latex(tmp_path)


def test_a_diagnostic_has_no_ranks_or_gaps(compared):
    text = str(compared("model_randomization"))
    assert "never ranked" in text
    assert text.splitlines()[2].split() == ["explainer", "score", "seconds"]


def test_a_result_shows_in_a_notebook_with_a_cost_only_if_it_was_computed(digits):
    bench = digits("class_detection")
    computed = bench.evaluate(SameLabel, max_eval_n=8)._repr_html_()
    given = bench.score(torch.zeros(8, len(bench.train_dataset)), 8)._repr_html_()
    assert all(text in computed for text in ("<table", "SameLabel", "1.000", "seconds"))
    assert "seconds" not in given


@pytest.mark.parametrize(
    ("bundle", "said"),
    [
        ("v1/bundles/lds", "(fresh runs; measurement: margin)"),
        ("v2_causal/bundles/loo", "(fixed run; measurement: margin)"),
        ("v2_imported/bundles/imported", "(imported truth; measurement: margin)"),
        ("v4_selection/bundles/fixed_selection", "the mean accuracy on held-out rows"),
    ],
)
def test_a_table_says_which_runs_and_which_measurement_its_score_is_of(bundle, said):
    bench = Benchmark.load_pretrained(Path(__file__).parents[1] / "fixtures" / bundle)
    assert said in bench.compare({"dot": GradDot}, max_eval_n=4, baselines=False).to_markdown()
