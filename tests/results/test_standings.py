from dataclasses import replace

import numpy as np
import pytest

from tdahub.errors import MetricError
from tdahub.results.standings import Standings
from tests.results.samples import result


def on_benchmarks(*benchmarks):
    return Standings([[{name: result(v) for name, v in each.items()}] for each in benchmarks])


@pytest.mark.parametrize("methods", [12, 50])  # with every pair tested, and without the obvious
@pytest.mark.parametrize("binary", [False, True])
def test_a_rank_is_one_plus_the_methods_that_are_better_beyond_noise(methods, binary):
    stream = np.random.default_rng(0)
    values = stream.normal(size=60) + stream.normal(size=(methods, 60))
    values += np.linspace(0, 2, methods)[:, None]
    found = on_benchmarks({str(i): row > 1 if binary else row for i, row in enumerate(values)})
    names = list(found.runs)
    better = {b: sum(found.gap(a, b).interval[0] > 0 for a in names) for b in names}
    assert found.ranks == {name: 1 + count for name, count in better.items()}
    assert 3 < len(set(found.ranks.values())) < methods


@pytest.mark.parametrize("others", [0, 45])
@pytest.mark.parametrize("benchmarks", [1, 2])
def test_scores_that_differ_in_their_last_digit_share_a_rank(others, benchmarks):
    scores = {"one": [1.0] * 20, "nearly": [1 - 2**-52] * 20}
    scores |= {str(other): [0.5] * 20 for other in range(others)}
    ranks = on_benchmarks(*[scores] * benchmarks).ranks
    assert (ranks["one"], ranks["nearly"]) == (1, 1)


def test_skipping_a_benchmark_gives_no_place_in_their_mean():
    easy, hard = {"skips": [1] * 50, "tries": [1] * 50}, {"tries": np.linspace(-0.9, -0.1, 50)}
    found = on_benchmarks(easy, hard)
    assert (found.ranks, found.score("tries").value) == ({"tries": 1}, pytest.approx(0.25))


def test_the_interval_over_benchmarks_is_that_of_a_mean_of_independent_means():
    stream = np.random.default_rng(0)
    samples = [stream.normal(0.5, spread, 400) for spread in (0.1, 0.3)]
    low, high = on_benchmarks(*({"a": sample} for sample in samples)).score("a").interval
    half = 1.96 * np.sqrt(sum(sample.var() / 400 for sample in samples)) / 2
    assert (high - low) / 2 == pytest.approx(half, rel=0.08)


def test_benchmarks_that_share_their_queries_do_not_count_as_more_evidence():
    stream = np.random.default_rng(0)
    samples = stream.normal(0.5, 0.2, 400) + stream.normal(0, 0.1, (4, 400))
    low, high = on_benchmarks(*({"a": sample} for sample in samples)).score("a").interval
    assert (high - low) / 2 == pytest.approx(1.96 * samples.mean(0).std() / 20, rel=0.08)
    wobble = samples[0] - samples[0].mean()
    one = {"a": samples[1], "near": samples[1] + wobble - 0.015}
    assert on_benchmarks(*[one] * 4).ranks == {"a": 1, "near": 1}


def test_several_benchmarks_tie_what_differs_within_noise_only():
    stream, benchmarks = np.random.default_rng(0), []
    for _ in range(2):
        shared, own = stream.normal(0.5, 0.2, (2, 200))
        wobble = own - own.mean()
        near, below = shared + wobble - 0.005, shared + wobble / 50 - 0.01
        benchmarks.append({"a": shared, "near": near, "below": below})
    assert on_benchmarks(*benchmarks).ranks == {"a": 1, "near": 1, "below": 2}


def test_more_seeds_do_not_narrow_the_interval_on_imported_truth():
    one = result(np.linspace(0.3, 0.5, 50), (0.1, 0.7), credit="Someone")
    seeds = [{"a": replace(one, fingerprint=str(seed))} for seed in range(3)]
    assert Standings([seeds]).score("a").interval == pytest.approx((0.1, 0.7))


def test_a_pooled_share_stays_between_0_and_1_whatever_its_metric():
    hits = [[1] * 20, [1] * 20, [1] * 12 + [0] * 8]
    seeds = [{"a": result(x, metric="mine", fingerprint=str(s))} for s, x in enumerate(hits)]
    assert Standings([seeds]).score("a").interval[1] == 1


def test_results_of_other_recipes_are_not_pooled():
    seeds = [{"a": result([0, 1], fingerprint=name, recipe=name)} for name in "xy"]
    with pytest.raises(MetricError, match="with the same data and code"):
        Standings([seeds])
