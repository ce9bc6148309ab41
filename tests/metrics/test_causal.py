"""The metrics of the tasks that retrain, on truths whose answers are known."""

import numpy as np
import pytest
import torch
from scipy import stats

from scripts.measure import interval_coverage
from tdahub.metrics import SubsetTruth
from tdahub.metrics.builtin.correlations import LeaveOneOutPearson, pearson
from tdahub.metrics.builtin.retraining import RemovalFall, SelectionQuality
from tdahub.metrics.truth import Retrained, RetrainingTruth
from tdahub.testing import run_metrics


def additive(worth, queries, held_out=None):
    """A truth in which every measurement is the summed `worth` ``[N]`` of the kept rows."""

    def retrain(keep, rows, seeds):
        return Retrained((keep.double() @ worth)[None, :, None].expand(1, *rows.shape))

    return RetrainingTruth(torch.arange(queries), retrain, held_out)


@pytest.mark.parametrize("scale", [1e-200, 1, 1e200])
def test_pearson_and_its_jackknife_equal_scipys(scale):
    x, y = np.random.default_rng(0).normal(size=(2, 3, 9))
    whole, without = pearson(x * scale, y)
    assert whole == pytest.approx(stats.pearsonr(x, y, axis=1).statistic)
    for column in range(9):
        rest = np.delete(x, column, 1), np.delete(y, column, 1)
        assert without[:, column] == pytest.approx(stats.pearsonr(*rest, axis=1).statistic)


def test_leave_one_out_rewards_the_true_effects_and_gives_a_constant_nothing():
    effects, masks = (
        torch.randn(2, 5, generator=torch.Generator().manual_seed(0)),
        ~torch.eye(5).bool(),
    )
    truth = SubsetTruth(masks, (masks.float() @ effects.T)[None])
    run_metrics(LeaveOneOutPearson, [3 * effects + 1], truth, expected=1)
    run_metrics(LeaveOneOutPearson, [effects, torch.full((2, 5), 0.1)], truth, expected=0.5)


def test_removal_averages_the_falls_over_k():
    worth = torch.tensor([1.0, 8, 2, 4]).double()
    expected = {"removal_fall": (8 + 14) / 2, "score@1": 8, "score@3": 14}
    run_metrics(RemovalFall([1, 3]), [worth[None]], additive(worth, 1), expected=expected)


def test_ties_are_broken_by_the_seed_and_never_by_the_order_of_rows():
    worth, tied = torch.arange(101.0).double(), [torch.zeros(400, 101)]
    falls = [run_metrics(RemovalFall([1], seed), tied, additive(worth, 400)) for seed in (0, 0, 1)]
    assert falls[0] == falls[1] != falls[2]
    assert falls[0]["removal_fall"] == pytest.approx(50, abs=5)
    truth = additive(worth, 400, torch.arange(2))
    kept = run_metrics(SelectionQuality([0.5]), tied, truth)["selection_quality"]
    assert kept == pytest.approx(5050 / 2, rel=0.2)


def test_selection_keeps_the_highest_sums_over_queries():
    worth, attributions = (
        torch.tensor([1.0, 8, 2, 4]).double(),
        torch.tensor([[5.0, 3, 0, 0], [-5, 0, 1, 2]]),
    )
    expected = {"selection_quality": (8 + 12) / 2, "score@0.25": 8, "all_rows": 15}
    truth = additive(worth, 2, torch.arange(3))
    run_metrics(SelectionQuality([0.25, 0.5]), [attributions], truth, expected=expected)


def test_removals_interval_covers_the_noise_that_a_seed_gives_to_all_queries():
    assert min(share for _, share in interval_coverage.removal(150)) > 0.88
