from dataclasses import replace

import numpy as np
import pytest

from tdahub.errors import MetricError
from tdahub.results.standings import Standings
from tests.results.samples import result


def standings_of(scores):
    return Standings([{name: result(values) for name, values in scores.items()}])


@pytest.mark.parametrize("methods", [12, 50])  # with every pair tested, and without the obvious
@pytest.mark.parametrize("binary", [False, True])
def test_a_rank_is_one_plus_the_methods_that_are_better_beyond_noise(methods, binary):
    stream = np.random.default_rng(0)
    values = stream.normal(size=60) + stream.normal(size=(methods, 60))
    values += np.linspace(0, 2, methods)[:, None]
    found = standings_of({str(i): row > 1 if binary else row for i, row in enumerate(values)})
    names = list(found.runs)
    better = {b: sum(found.gap(a, b).interval[0] > 0 for a in names) for b in names}
    assert found.ranks == {name: 1 + count for name, count in better.items()}
    assert 3 < len(set(found.ranks.values())) < methods


@pytest.mark.parametrize("others", [0, 45])
def test_scores_that_differ_in_their_last_digit_share_a_rank(others):
    scores = {"one": [1.0] * 20, "nearly": [1 - 2**-52] * 20}
    scores |= {str(other): [0.5] * 20 for other in range(others)}
    ranks = standings_of(scores).ranks
    assert (ranks["one"], ranks["nearly"]) == (1, 1)


def test_more_seeds_do_not_narrow_the_interval_on_imported_truth():
    one = result(np.linspace(0.3, 0.5, 50), (0.1, 0.7), credit="Someone")
    seeds = [{"a": replace(one, fingerprint=str(seed))} for seed in range(3)]
    assert Standings(seeds).score("a").interval == pytest.approx((0.1, 0.7))


def test_a_pooled_share_stays_between_0_and_1_whatever_its_metric():
    hits = [[1] * 20, [1] * 20, [1] * 12 + [0] * 8]
    seeds = [{"a": result(x, metric="mine", fingerprint=str(s))} for s, x in enumerate(hits)]
    assert Standings(seeds).score("a").interval[1] == 1


def test_results_of_other_recipes_are_not_pooled():
    seeds = [{"a": result([0, 1], fingerprint=name, recipe=name)} for name in "xy"]
    with pytest.raises(MetricError, match="with the same data and code"):
        Standings(seeds)
