"""The score of data selection rests on fixed queries, and its interval on the choice of rows."""

from itertools import combinations
from pathlib import Path

import pytest
import torch

from tdahub import Benchmark, Comparison
from tdahub.explainers import GradDot, Random

OLD_BUNDLE = Path(__file__).parents[2] / "fixtures/v2_causal/bundles/selection"


@pytest.fixture
def selection(make_card):
    def build(**args):
        args = {"keep": [0.1], "seeds": 2, "label_noise": 0.5, "flip_to": "next"} | args
        return Benchmark.train(make_card(task="data_selection", task_args=args), workers=1)

    return build


def test_copies_of_random_tie_and_choosing_clean_rows_does_not(selection):
    bench = selection()
    copies = {str(seed): bench.evaluate(Random, seed=seed) for seed in range(14)}
    knowing = torch.rand(1, 300, generator=torch.Generator().manual_seed(0))
    knowing[0, bench.train_dataset.transform_indices] = -1
    found = Comparison(copies | {"clean": bench.score(knowing.expand(len(bench.queries()), -1))})
    gaps = [found.difference(a, b) for a, b in combinations(copies, 2)]
    assert sum(not low <= 0 <= high for _, low, high in gaps) < 0.15 * len(gaps)
    assert sum(found.difference("clean", name)[1] > 0 for name in copies) > len(copies) / 2
    ends = [end for result in found.results.values() for ci in result.ci.values() for end in ci]
    assert 0 <= min(ends) < max(ends) <= 1


def test_the_card_fixes_the_queries_whatever_a_run_asks_for(selection):
    bench = selection(queries=30)
    whole = bench.evaluate(GradDot, max_eval_n=None)
    quick = bench.evaluate(GradDot, max_eval_n=5, eval_seed=1)
    assert (quick.n_queries, dict(quick), quick.ci) == (30, dict(whole), whole.ci)
    assert quick.caveats == []


def test_a_bundle_that_fixes_no_queries_has_a_caveat_on_a_part_of_them():
    bench = Benchmark.load_pretrained(OLD_BUNDLE, workers=1)
    assert "only 3 of" in bench.evaluate(GradDot, max_eval_n=3).caveats[0]
    assert bench.evaluate(GradDot).caveats == []
