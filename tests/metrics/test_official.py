"""The official metrics against scikit-learn, scipy, and the enumeration of every order of ties."""

from fractions import Fraction
from itertools import permutations, product

import numpy as np
import pytest
import torch
from scipy import stats
from sklearn.metrics import average_precision_score, roc_auc_score

from tdahub.metrics import (
    LDS,
    AveragePrecision,
    DetectionAUC,
    MetricError,
    RandomizationCorrelation,
    RankAgreement,
    ReciprocalRank,
    RelevanceTruth,
    SubsetTruth,
    TailPatchRise,
    TaskType,
    TopKDistinctShare,
    TopKOverlap,
    TopKPrecision,
    TopKRecall,
    compute_metrics,
)
from tdahub.metrics.builtin.correlations import subset_ranks
from tdahub.metrics.builtin.retrieval import detection_curve
from tdahub.metrics.jackknife import rank_correlation
from tdahub.metrics.ties import centred_ranks
from tdahub.metrics.truth import StepTruth
from tdahub.testing import assert_agreeing_repeats_change_nothing, run_metrics


def orders(row):
    """Every ranking, best first, that `row` allows."""
    return [list(p) for p in permutations(range(len(row))) if (np.diff(row[list(p)]) <= 0).all()]


def tied_case(seed):
    rng = np.random.default_rng(seed)
    return rng.integers(0, 1 + seed % 4, 6).astype(float), rng.permutation(6) <= seed % 5


def step_truth(rises, asked=None):
    """A truth that looks its rises up in a ``[Q, N]`` table, and adds the pairs to `asked`."""
    rises = torch.as_tensor(rises)

    def look_up(queries, rows):
        if asked is not None:
            asked.append(len(rows))
        return rises[queries, rows]

    return StepTruth(rises > 0, query_ids=torch.arange(len(rises)), rises=look_up)


def problem(task, queries=12, n=80):
    rng = np.random.default_rng(0)
    truth = RelevanceTruth(rng.random((queries, n)) < 0.3)
    if task == TaskType.TAIL_PATCH:
        truth = step_truth(rng.normal(size=(queries, n)))
    if task in (TaskType.LINEAR_DATAMODELING, TaskType.IN_CONTEXT_DATAMODELING):
        truth = SubsetTruth(rng.random((15, n)) < 0.5, rng.normal(size=(2, 15, queries)))
    shape = (2, queries, n) if task == TaskType.MODEL_RANDOMIZATION else (queries, n)
    return rng.normal(size=shape).round(1), truth


@pytest.mark.parametrize("seed", range(20))
def test_ties_count_as_the_mean_over_every_order(seed):
    row, relevant = tied_case(seed)
    k, rises = 1 + seed % 3, np.where(relevant, 1, -1) * np.arange(1.0, 7)
    hits = np.array([relevant[order] for order in orders(row)])
    curve = np.pad(hits.cumsum(1), ((0, 0), (1, 0))).mean(0) / relevant.sum()
    expected = {
        "top_k_precision": hits[:, :k].mean(),
        "average_precision": (hits * hits.cumsum(1) / np.arange(1, 7)).sum(1).mean()
        / relevant.sum(),
        "detection_auc": np.trapezoid(curve, dx=1 / 6),
        "reciprocal_rank": (1 / (hits.argmax(1) + 1)).mean(),
        "top_k_recall": hits[:, :k].any(1).mean(),
        "tail_patch_rise": rises[np.array(orders(row))[:, :k]].mean(),
    }
    metrics = [TopKPrecision(k), AveragePrecision, DetectionAUC]
    metrics += [ReciprocalRank, TopKRecall(k), TailPatchRise(k)]
    truth = step_truth(rises[None])
    run_metrics(metrics, [row[None]], truth, expected=expected, tolerance=1e-13)
    assert detection_curve(row, relevant, np.arange(7) / 6) == pytest.approx(curve)


def test_a_large_tie_takes_few_steps_and_favours_no_place_in_the_training_set():
    asked = []
    truth = step_truth(torch.linspace(0, 1, 500).repeat(400, 1), asked)
    score = compute_metrics("tail_patch", torch.zeros(400, 500), truth)["score"]
    assert score == pytest.approx(0.5, abs=0.015)  # three standard errors
    assert sum(asked) == 400 * 10


@pytest.mark.parametrize("task", ["mrr", "recall_at_k"])
def test_a_query_without_evidence_has_no_rank(task):
    truth = RelevanceTruth(torch.arange(3)[:, None] * torch.ones(6) != 1)
    with pytest.raises(MetricError, match="query 1: no training example is relevant"):
        compute_metrics(task, torch.zeros(3, 6), truth)


@pytest.mark.parametrize("seed", range(8))
def test_top_k_metrics_count_ties_as_the_mean_over_every_pair_of_orders(seed):
    rows = np.random.default_rng(seed).integers(0, 3, (2, 5)).astype(float)
    tops = list(product(*([set(order[:2]) for order in orders(row)] for row in rows)))
    distinct = np.mean([len(a | b) for a, b in tops])
    run_metrics(TopKDistinctShare(k=2), [rows], expected=distinct / 4, tolerance=1e-13)
    shared = np.mean([len(a & b) for a, b in tops])
    run_metrics(TopKOverlap(k=2), [rows[:1]], reference=rows[1:], expected=shared / 2)


def test_average_precision_equals_scikit_learn_without_ties():
    _, truth = problem(TaskType.SHORTCUT_DETECTION)
    repeats = np.random.default_rng(1).normal(size=(2, 12, 80))
    scores = np.array([list(map(average_precision_score, truth.relevant, r)) for r in repeats])
    expected = {"score": scores.mean(), "score_max": scores.max(0).mean()}
    task = TaskType.SHORTCUT_DETECTION
    run_metrics(None, repeats, truth, task=task, reducer="max", expected=expected, tolerance=1e-13)


def test_detection_auc_is_scikit_learns_roc_area_rescaled_on_the_scored_rows():
    rng = np.random.default_rng(0)
    flipped, scored = rng.random(500) < 0.2, rng.random(500) < 0.8
    row = (rng.normal(size=500) + flipped).round(1)
    fraction = flipped[scored].mean()
    area = fraction / 2 + (1 - fraction) * roc_auc_score(flipped[scored], row[scored])
    truth = RelevanceTruth(flipped[None], scored)
    run_metrics(DetectionAUC, [row[None]], truth, expected=area, tolerance=1e-13)


@pytest.mark.parametrize(
    ("correlation", "oracle"), [("spearman", stats.spearmanr), ("kendall", stats.kendalltau)]
)
class TestLDS:
    def test_it_equals_scipy_with_ties_on_both_sides(self, correlation, oracle):
        rng = np.random.default_rng(0)
        rows, masks = rng.integers(-1, 2, (9, 30)), rng.random((25, 30)) < 0.5
        outcomes = rng.integers(0, 4, (3, 25, 9))
        pairs = zip(rows @ masks.T, outcomes.mean(0).T, strict=True)
        expected = np.mean([oracle(*pair).statistic for pair in pairs])
        truth = SubsetTruth(masks, outcomes)
        run_metrics(LDS(correlation), [rows], truth, expected=expected, tolerance=1e-13)

    @pytest.mark.parametrize(("subsets", "levels"), [(14, 6), (33, 3), (64, 10**6), (20_000, 900)])
    def test_leaving_out_a_subset_equals_scipy_on_the_rest(
        self, correlation, oracle, subsets, levels
    ):
        rows = np.random.default_rng(0).integers(0, levels, (2, 2, subsets))
        rows[1] += rows[0]
        found = rank_correlation(*centred_ranks(rows), correlation == "kendall")
        for a, b, scores in zip(*rows, found, strict=True):
            assert scores[0] == pytest.approx(oracle(a, b).statistic, abs=1e-13)
            for m in range(0, subsets, 1 + subsets // 8):
                expected = oracle(np.delete(a, m), np.delete(b, m)).statistic
                assert scores[1 + m] == pytest.approx(expected, abs=1e-13)


@pytest.mark.parametrize(
    "values",
    [[0.1, 0.2, 0.3], [1e30, 1e-30, -1e30, 3e-30], [1 + 2e-16, 1.0], [1.7e308, 1e308], [5e-324, 0]],
)
def test_subset_sums_are_ranked_as_exact_fractions_are(values):
    rng = np.random.default_rng(0)
    rows = rng.choice(values, (3, 12))
    masks = np.array([rng.permutation(12) < 6 for _ in range(30)])
    found = subset_ranks(torch.tensor(rows), torch.tensor(masks))
    for row, ranks in zip(rows, found, strict=True):
        sums = [sum(map(Fraction, row[mask])) for mask in masks]
        assert ranks.tolist() == [sum((s > t) - (s < t) for t in sums) for s in sums]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_constant_attributions_have_an_lds_of_exactly_zero(dtype):
    rng = np.random.default_rng(0)
    masks = np.array([rng.permutation(5000) < 2500 for _ in range(20)])
    truth = SubsetTruth(masks, rng.normal(size=(1, 20, 3)))
    rows = torch.full((3, 5000), 0.1, dtype=dtype)
    assert compute_metrics(TaskType.LINEAR_DATAMODELING, rows, truth) == {"score": 0.0}


def test_the_noise_ceiling_is_spearman_brown_of_scipys_correlations():
    rng = np.random.default_rng(0)
    masks, rows = rng.random((20, 50)) < 0.5, rng.normal(size=(8, 50))
    outcomes = masks @ rows.T + rng.normal(size=(3, 20, 8)) * np.geomspace(1, 1000, 8)
    pairs = [
        stats.spearmanr(outcomes[:, :, q].T).statistic[np.triu_indices(3, 1)] for q in range(8)
    ]
    agreement = np.mean(pairs, 1)
    assert agreement.min() < 0
    ceiling = np.sqrt((3 * agreement / (1 + 2 * agreement)).clip(0)).mean()
    found = compute_metrics(TaskType.LINEAR_DATAMODELING, rows, SubsetTruth(masks, outcomes))
    assert found["noise_ceiling"] == pytest.approx(ceiling)
    assert found["ceiling_share"] == pytest.approx(found["score"] / ceiling)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_ranks_equal_scipys_with_signed_zeros_and_extremes(dtype):
    rng = np.random.default_rng(0)
    pool = np.append(rng.normal(size=30), [0.0, 1e-45, 3e38, 1.0, 1 + 2**-23]).astype(dtype)
    rows = rng.choice(np.append(pool, -pool), (6, 200))
    assert (centred_ranks(rows) == 2 * stats.rankdata(rows, axis=1) - 201).all()


def test_rank_correlations_between_attributions_equal_scipy():
    passes, _ = problem(TaskType.MODEL_RANDOMIZATION)
    passes[1] += passes[0]
    expected = np.mean([stats.spearmanr(a, b).statistic for a, b in zip(*passes, strict=True)])
    run_metrics(RandomizationCorrelation, [passes], expected=expected, tolerance=1e-13)
    run_metrics(RankAgreement, [passes[0]], reference=passes[1], expected=expected)


def test_in_single_mode_the_pairwise_metrics_compare_with_relevance():
    rows, truth = [[4, 3, 2, 1]], RelevanceTruth([[True, False, False, False]])
    run_metrics(TopKOverlap(k=2, call_type="single"), [rows], truth, expected=0.5)
    expected = stats.spearmanr(rows[0], truth.relevant[0]).statistic
    run_metrics(RankAgreement("single"), [rows], truth, expected=expected)


def test_a_constant_pass_is_an_error_in_model_randomization():
    passes, _ = problem(TaskType.MODEL_RANDOMIZATION)
    passes[1, 7] = 3
    with pytest.raises(MetricError, match="query 7: its attributions under the random weights"):
        compute_metrics(TaskType.MODEL_RANDOMIZATION, passes)


def test_perfect_attributions_get_the_best_score_and_constant_ones_chance():
    relevant = torch.arange(200).expand(4, -1) % 10 == 0
    truth = RelevanceTruth(relevant)
    best = {"class_detection": 1, "shortcut_detection": 1, "mislabeling_detection": 0.95}
    for task, score in best.items():
        assert compute_metrics(task, relevant, truth) == {"score": score}
    for task, score in {"class_detection": 0.1, "mislabeling_detection": 0.5}.items():
        assert compute_metrics(task, torch.zeros(4, 200), truth) == {"score": score}
    rows, subsets = problem(TaskType.LINEAR_DATAMODELING)
    rows += np.random.default_rng(0).normal(size=rows.shape)
    exact = SubsetTruth(subsets.masks, (subsets.masks.numpy() @ rows.T)[None])
    assert compute_metrics("linear_datamodeling", rows, exact) == {"score": 1}
    assert compute_metrics("top_k_cardinality", torch.eye(4).repeat(1, 5)) == {"score": 1}


CAUSAL = {"leave_one_out", "counterfactual_removal", "data_selection"}  # in test_causal.py


@pytest.mark.parametrize("task", [task for task in TaskType if task not in CAUSAL])
class TestEveryTask:
    def test_neither_blocks_nor_agreeing_repeats_change_a_digit(self, task):
        assert_agreeing_repeats_change_nothing(None, *problem(task), task=task, tolerance=0)

    def test_the_order_of_queries_changes_nothing(self, task):
        rows, truth = problem(task, queries=300)
        order = torch.randperm(300, generator=torch.Generator().manual_seed(0))
        shuffled = compute_metrics(task, rows[..., order, :], truth[order])
        assert shuffled == pytest.approx(compute_metrics(task, rows, truth), abs=1e-15)

    def test_float64_is_not_rounded_into_ties(self, task):
        rows, truth = problem(task)
        rows = (rows * 10).round()
        if isinstance(truth, SubsetTruth):
            truth = SubsetTruth(torch.rand(15, 80).argsort(1) < 40, truth.outcomes)
        expected = compute_metrics(task, rows, truth)
        assert compute_metrics(task, 1 + rows * 2.0**-45, truth) == expected
        assert compute_metrics(task, (1 + rows * 2.0**-45).tolist(), truth) == expected
        assert compute_metrics(task, rows.astype(int) + 2**40, truth) == expected

    @pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
    def test_a_value_that_is_not_finite_is_refused_by_query(self, task, bad):
        rows, truth = problem(task, queries=300)
        rows[..., 290, 5] = bad
        with pytest.raises(MetricError, match="example 5 for query 290"):
            compute_metrics(task, rows, truth)

    def test_a_wrong_shape_and_no_queries_are_refused(self, task):
        rows, truth = problem(task)
        with pytest.raises(MetricError, match=r"12, 80\].*12, 79\]"):
            compute_metrics(task, rows[..., 1:], truth)
        with pytest.raises(MetricError, match="no queries"):
            compute_metrics(task, rows[..., :0, :], truth[:0])


@pytest.mark.parametrize(
    "convert",
    [
        lambda rows: rows.astype(">f4"),
        lambda rows: np.asfortranarray(rows[::-1])[::-1],
        lambda rows: np.broadcast_to(rows, rows.shape),
        lambda rows: torch.tensor(rows).bfloat16(),
        lambda rows: torch.tensor(rows, requires_grad=True),
        lambda rows: torch.tensor(rows).to_sparse(),
    ],
)
def test_every_layout_of_the_same_numbers_scores_the_same(convert):
    rows, truth = problem("mixed_datasets")
    expected = compute_metrics("mixed_datasets", rows, truth)
    assert compute_metrics("mixed_datasets", convert(rows), truth) == expected


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: compute_metrics("class_detection", [[1.0]]), "needs a RelevanceTruth"),
        (lambda: compute_metrics("top_k_cardinality", [[1j] * 9]), "real numbers"),
        (lambda: compute_metrics("top_k_cardinality", [[1], [1, 2]]), "not a matrix"),
        (lambda: compute_metrics("top_k_cardinality", [[1, 2]]), "Lower k"),
        (lambda: compute_metrics("class_detecton", [[1]]), "Did you mean 'class_detection'"),
        (lambda: compute_metrics("mixed_datasets", [[1]], RelevanceTruth([[False]])), "query 0"),
        (lambda: RelevanceTruth(torch.ones(2, 3)), "boolean"),
        (lambda: SubsetTruth(torch.ones(2, 3) > 0, torch.ones(2, 4)), r"\[S, M, B\]"),
        (lambda: SubsetTruth([[True]], [[[np.nan]]]), "subset 0 under seed 0"),
        (lambda: RelevanceTruth([[True]], [False]), "no training row"),
        (
            lambda: DetectionAUC().compute(torch.ones(1, 1), RelevanceTruth([[True]], [True])),
            "only some",
        ),
        (lambda: LDS("pearson"), "kendall"),
        (lambda: TopKDistinctShare(k=0), "1 or more"),
    ],
)
def test_bad_input_is_a_metric_error(call, message):
    with pytest.raises(MetricError, match=message):
        call()
