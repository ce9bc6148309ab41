import numpy as np
import pytest
from scipy import stats

from tdahub.results.standings import Score, over_seeds


def seed_score(values, first_id=0):
    half = 1.96 * values.std(ddof=1) / len(values) ** 0.5
    ids = first_id + np.arange(len(values))
    return Score(values.mean(), (values.mean() - half, values.mean() + half), ids, values)


def test_seeds_that_share_no_query_give_students_interval():
    values = np.random.default_rng(0).normal([[0], [1], [3]], 1, (3, 50))
    means = values.mean(1)
    mean, interval, *_ = over_seeds([seed_score(row, 50 * seed) for seed, row in enumerate(values)])
    assert mean == pytest.approx(means.mean())
    assert interval == pytest.approx(stats.t.interval(0.95, 2, mean, stats.sem(means)))


def test_repeating_one_seed_does_not_shrink_the_noise_of_its_queries():
    score = seed_score(np.random.default_rng(0).normal(size=50))
    assert over_seeds([score] * 3)[1] == pytest.approx(score.interval, abs=1e-4)
    whole = Score(score.value, score.interval)
    assert over_seeds([whole] * 3)[1] == pytest.approx(score.interval, abs=1e-4)


def test_a_seed_without_an_interval_leaves_the_mean_without_one():
    assert over_seeds([Score(1, (0, 2)), Score(3, None)])[:2] == (2, None)


@pytest.mark.parametrize(("seeds", "queries"), [(0, 0), (0, 1), (0.3, 1), (1, 0.3)])
def test_three_seeds_cover_the_mean_over_all_seeds_and_queries(seeds, queries):
    rng, covered = np.random.default_rng(1), []
    for _ in range(1000):
        values = (
            rng.normal(0, seeds, (3, 1)) + rng.normal(0, queries, 40) + rng.normal(size=(3, 40))
        )
        low, high = over_seeds([seed_score(row) for row in values])[1]
        covered.append(low <= 0 <= high)
    assert 0.925 < np.mean(covered) < 0.98
