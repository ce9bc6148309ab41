import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from tdahub import Comparison
from tdahub.leaderboard import scorekeeper
from tdahub.leaderboard.pins import pin_of
from tdahub.leaderboard.scorekeeper import Judge, Marks, ranking
from tdahub.metrics import MetricSuite, SubsetTruth
from tests.leaderboard.boards import QUERIES, built, fitted
from tests.results.samples import result


@pytest.mark.parametrize("task", ["lds", "classes", "mislabeling_detection"])
def test_ranks_are_those_of_a_comparison(task, digits, tmp_path):
    bench = digits(task) if "_" in task else built(task)
    queries, stream = bench.queries(QUERIES), torch.Generator().manual_seed(0)
    best = fitted(bench, queries) if task == "lds" else bench.ground_truth(queries).relevant.float()
    judge = Judge(pin_of(bench._loaded, queries.draw), bench._loaded, queries)
    marks, results, path = {}, {}, tmp_path / "entry.safetensors"
    for step in range(12):
        matrix = step / 6 * best / best.std() + torch.randn(best.shape, generator=stream)
        save_file({"attributions": matrix.contiguous(), "query_ids": queries.ids}, path)
        marks[str(step)], results[str(step)] = judge.score_file(path), bench.score(matrix, QUERIES)
    expected = Comparison(results).ranks
    assert {row.name: row.rank for row in ranking(marks, {}).rows} == expected
    assert 1 < len(set(expected.values())) < len(results)


def test_a_board_does_not_rank_scores_apart_by_their_last_digit():
    marks = {"one": Marks(result([1] * 20)), "nearly": Marks(result([1 - 2**-52] * 20))}
    assert [row.rank for row in ranking(marks, {}).rows] == [1, 1]


def test_honest_entries_are_flagged_no_more_often_than_stated(monkeypatch):
    """Queries that move together, as they do after retraining, make the draw of subsets count."""
    monkeypatch.setattr(scorekeeper, "FALSE_FLAG_RATE", 0.1)
    stream = torch.Generator().manual_seed(0)
    effects = torch.randn(1, 60, generator=stream) + 0.5 * torch.randn(6, 60, generator=stream)

    def on_fresh_subsets(count):
        masks = torch.rand(count, 60, generator=stream) < 0.5
        outcomes = masks.float() @ effects.T + 6 * torch.randn(count, 1, generator=stream)
        suite = MetricSuite("linear_datamodeling")
        suite.update(effects, SubsetTruth(masks, outcomes[None]))
        found = result([0] * 6)
        found.outputs = suite._outputs()
        return found

    public, sealed = ([on_fresh_subsets(count) for _ in range(60)] for count in (40, 24))
    rate = np.mean([Marks(first, second).flagged for first in public for second in sealed])
    assert 0.03 < rate < 0.14
