import numpy as np
import pytest
from scipy import stats

from scripts.measure import interval_coverage as simulation
from tdahub.metrics import RelevanceTruth, SubsetTruth
from tdahub.metrics.intervals import mean_interval, paired_interval


@pytest.mark.parametrize(
    ("hits", "n", "expected"),  # the worked examples of Newcombe (1998)
    [(81, 263, (0.2553, 0.3662)), (0, 20, (0, 0.1611)), (1, 29, (0.0061, 0.1718))],
)
def test_zeros_and_ones_get_wilsons_interval(hits, n, expected):
    assert mean_interval((np.arange(n) < hits).astype(float)) == pytest.approx(expected, abs=5e-5)


def test_other_values_get_scipys_bca_interval_in_any_order():
    values = np.random.default_rng(0).beta(4, 0.3, 200)
    low, high = stats.bootstrap((values,), np.mean, rng=0).confidence_interval
    assert mean_interval(values) == pytest.approx((low, high), abs=(high - low) / 20)
    assert mean_interval(values[::-1]) == mean_interval(values)


def test_paired_zeros_and_ones_exclude_zero_exactly_when_mcnemars_test_rejects():
    for wins in range(1, 25):
        for losses in range(wins):
            first = np.arange(100) < wins
            second = np.arange(100)[::-1] < losses
            low, high = paired_interval(first.astype(float), second.astype(float))
            assert low < (wins - losses) / 100 < high
            assert (low > 0) == ((wins - losses) ** 2 / (wins + losses) > stats.chi2.ppf(0.95, 1))


def test_perfect_scores_keep_an_interval():
    bound = 1 - stats.binomtest(200, 200).proportion_ci(method="wilson").low
    assert paired_interval(np.ones(200), np.ones(200)) == pytest.approx((-bound, bound))
    rng = np.random.default_rng(0)
    rows, masks = rng.normal(size=(200, 30)), rng.random((10, 30)) < 0.5
    run = simulation.outputs(
        "linear_datamodeling", rows, SubsetTruth(masks, (masks @ rows.T)[None])
    )
    assert simulation.interval(run["score"]) == pytest.approx((1 - bound, 1))
    flipped = (np.arange(2000) < 200)[None]
    run = simulation.outputs("mislabeling_detection", flipped, RelevanceTruth(flipped))
    assert simulation.interval(run["score"]) == pytest.approx((0.95 - 0.9 * bound, 0.95))


def test_one_query_has_no_interval():
    assert mean_interval(np.ones(1)) is None


def test_the_mislabeling_interval_is_that_of_resampling_the_rows():
    rng = np.random.default_rng(0)
    flipped, clean = rng.normal(1, 1, 300), rng.normal(0, 1, 900)

    def area(a, b, axis):
        return 0.125 + 0.75 * stats.mannwhitneyu(a, b, axis=axis).statistic / (300 * 900)

    low, high = stats.bootstrap(
        (flipped, clean), area, n_resamples=2000, method="percentile", rng=0
    ).confidence_interval
    truth = RelevanceTruth((np.arange(1200) < 300)[None])
    run = simulation.outputs("mislabeling_detection", np.append(flipped, clean)[None], truth)
    assert simulation.interval(run["score"]) == pytest.approx((low, high), abs=(high - low) / 10)


# Few trials, so loose bounds. scripts/measure/interval_coverage.py measures to half a percent.
def test_intervals_over_queries_cover_the_truth():
    assert 0.93 < np.mean([share for _, share in simulation.over_queries(120, 200)]) < 0.97


def test_lds_intervals_cover_the_truth_where_queries_alone_do_not():
    found = dict(simulation.lds(200, 40, 20, 0.3))
    assert found.pop("queries alone") < 0.8
    assert all(0.91 < share < 0.99 for share in found.values())


@pytest.mark.parametrize(("seeds", "noise"), [(2, 1.0), (4, 2.0)])
def test_the_noise_ceiling_is_what_the_true_effects_score(seeds, noise):
    estimate, perfect = simulation.ceiling(20, seeds, noise)
    assert estimate == pytest.approx(perfect, abs=0.02)
