import numpy as np
import pytest
import torch

from tdahub.benchmarks.results.comparison import Comparison
from tdahub.leaderboard.pinning import pin_of
from tdahub.leaderboard.review import scoring
from tdahub.leaderboard.review.ranking import rank
from tdahub.leaderboard.review.scoring import Judge, Score, Scores
from tdahub.metrics import MetricSuite, SubsetTruth
from tdahub.metrics.intervals import mean_interval
from tests.leaderboard.boards import QUERIES, built, fitted


def scores(values):
    values = np.array(values, dtype=float)
    return Scores(Score(values.mean(), mean_interval(values), values))


@pytest.mark.parametrize("task", ["lds", "classes", "mislabeling_detection"])
def test_ranks_are_those_of_a_comparison(task, digits):
    bench = digits(task) if "_" in task else built(task)
    queries, stream = bench.queries(QUERIES), torch.Generator().manual_seed(0)
    best = fitted(bench, queries) if task == "lds" else bench.ground_truth(queries).relevant.float()
    matrices = {
        str(step): step / 6 * best / best.std() + torch.randn(best.shape, generator=stream)
        for step in range(12)
    }
    judge = Judge(pin_of(bench._loaded, queries.draw), bench._loaded, queries)
    rows = rank([{name: judge.score([matrix]) for name, matrix in matrices.items()}]).rows
    expected = Comparison({name: bench.score(m, QUERIES) for name, m in matrices.items()}).ranks
    assert {row.name: row.rank for row in rows} == expected
    assert 1 < len(set(expected.values())) < len(matrices)


def test_skipping_a_benchmark_gives_no_place_in_the_suite():
    easy = {"skips": scores([1] * 50), "tries": scores([1] * 50)}
    hard = {"tries": scores(np.linspace(-0.9, -0.1, 50))}
    [row] = rank([easy, hard]).rows
    assert (row.name, row.rank, row.score) == ("tries", 1, pytest.approx(0.25))


def test_a_suites_interval_is_that_of_a_mean_of_independent_means():
    stream = np.random.default_rng(0)
    samples = [stream.normal(0.5, spread, 400) for spread in (0.1, 0.3)]
    [row] = rank([{"a": scores(sample)} for sample in samples]).rows
    half = 1.96 * np.sqrt(sum(sample.var() / 400 for sample in samples)) / 2
    assert (row.ci[1] - row.ci[0]) / 2 == pytest.approx(half, rel=0.08)


def test_benchmarks_that_share_their_queries_do_not_count_as_more_evidence():
    stream = np.random.default_rng(0)
    samples = stream.normal(0.5, 0.2, 400) + stream.normal(0, 0.1, (4, 400))
    [row] = rank([{"a": scores(sample)} for sample in samples]).rows
    half = 1.96 * samples.mean(0).std() / np.sqrt(400)
    assert (row.ci[1] - row.ci[0]) / 2 == pytest.approx(half, rel=0.08)
    wobble = samples[0] - samples[0].mean()
    one = {"a": scores(samples[1]), "near": scores(samples[1] + wobble - 0.015)}
    assert [row.rank for row in rank([one] * 4).rows] == [1, 1]


def test_a_suite_ties_what_differs_within_noise_only():
    stream = np.random.default_rng(0)
    benchmarks = []
    for _ in range(2):
        shared, own = stream.normal(0.5, 0.2, (2, 200))
        wobble = own - own.mean()
        near, below = shared + wobble - 0.005, shared + wobble / 50 - 0.01
        benchmarks.append({"a": scores(shared), "near": scores(near), "below": scores(below)})
    ranks = {row.name: row.rank for row in rank(benchmarks).rows}
    assert ranks == {"a": 1, "near": 1, "below": 3}


def test_honest_entries_are_flagged_no_more_often_than_stated(monkeypatch):
    """Queries that move together, as they do after retraining, make the draw of subsets count."""
    monkeypatch.setattr(scoring, "FALSE_FLAG_RATE", 0.1)
    stream = torch.Generator().manual_seed(0)
    effects = torch.randn(1, 60, generator=stream) + 0.5 * torch.randn(6, 60, generator=stream)

    def on_fresh_subsets(count):
        masks = torch.rand(count, 60, generator=stream) < 0.5
        outcomes = masks.float() @ effects.T + 6 * torch.randn(count, 1, generator=stream)
        suite = MetricSuite("linear_datamodeling")
        suite.update(effects, SubsetTruth(masks, outcomes[None]))
        return scoring._summary(suite)

    public, sealed = ([on_fresh_subsets(count) for _ in range(60)] for count in (40, 24))
    rate = np.mean([Scores(first, second).flagged for first in public for second in sealed])
    assert 0.03 < rate < 0.14
