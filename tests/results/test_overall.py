import re
from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import rankdata

from tdahub import Comparison
from tdahub.benchmarks import SuiteComparison
from tests.results.samples import WOBBLE, result


def suite(*benchmarks):
    columns = {
        f"b{at}": [Comparison({n: result(v, label=f"b{at}") for n, v in values.items()})]
        for at, values in enumerate(benchmarks)
    }
    return SuiteComparison(columns)


def test_a_mean_place_is_the_mean_of_the_ranks_by_score_whatever_their_scale():
    scores = np.random.default_rng(0).integers(4, size=(5, 6)) * np.logspace(-3, 1, 5)[:, None]
    found = suite(*({str(n): [score] * 9 for n, score in enumerate(row)} for row in scores)).overall
    expected = rankdata(-scores, axis=1).mean(0)
    assert [found[str(n)][0] for n in range(6)] == pytest.approx(expected)
    assert [mean for mean, _, _ in found.values()] == pytest.approx(sorted(expected))


def test_the_brackets_hold_the_places_that_the_paired_tests_leave_open():
    clear = {"a": 0.9 + WOBBLE, "b": 0.5 + WOBBLE, "c": WOBBLE}
    close = {"a": 0.5 + WOBBLE, "b": 0.501 - WOBBLE, "c": WOBBLE}
    assert suite(clear, close).overall == {"a": (1.5, 1, 1.5), "b": (1.5, 1.5, 2), "c": (3, 3, 3)}


def test_the_brackets_cover_the_true_mean_place():
    stream, truth = np.random.default_rng(0), np.array([[0.0, 0.1, 0.3, 0.6], [0.3, 0, 0.1, 0.15]])
    expected, covered = rankdata(-truth, axis=1).mean(0), []
    for _ in range(40):
        values = truth[..., None] + stream.normal(0, 0.5, (2, 4, 40))
        found = suite(*({str(n): row for n, row in enumerate(each)} for each in values)).overall
        covered += [found[str(n)][1] <= expected[n] <= found[str(n)][2] for n in range(4)]
    assert np.mean(covered) >= 0.95


def test_methods_with_no_result_share_the_last_places_and_every_format_says_so(tmp_path):
    easy = {"skips": 3 + WOBBLE, "fails": 2 + WOBBLE, "tries": 1 + WOBBLE}
    found = suite(easy, {"tries": WOBBLE - 5}, {"tries": WOBBLE - 5})
    assert {name: mean for name, (mean, _, _) in found.overall.items()} == pytest.approx(
        {"tries": (3 + 1 + 1) / 3, "skips": (1 + 2.5 + 2.5) / 3, "fails": (2 + 2.5 + 2.5) / 3}
    )
    assert re.search(r"(?s)tries +1.7 .*skips +2.0 .*fails +2.3 ", found.table("text"))
    found.to_html(tmp_path / "report.html")
    caption = found.table("latex").splitlines()[1]
    for text in (found.table("text"), caption, (tmp_path / "report.html").read_text()):
        assert "no result on a benchmark share its last places" in " ".join(text.split())


def test_less_may_be_better_and_a_diagnostic_does_not_count():
    def column(a, b, *, ranked=True, higher=True):
        results = {"a": result(a + WOBBLE, ranked=ranked), "b": result(b + WOBBLE, ranked=ranked)}
        for each in results.values():
            each.outputs["score"] = replace(each.outputs["score"], higher_is_better=higher)
        return [Comparison(results)]

    columns = {"up": column(2, 1), "diagnostic": column(1, 2, ranked=False)}
    assert SuiteComparison(columns).overall == {}
    found = SuiteComparison(columns | {"down": column(1, 2, higher=False)}).overall
    assert found == {"a": (1, 1, 1), "b": (2, 2, 2)}
