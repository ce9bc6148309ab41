from collections import Counter
from math import log

import numpy as np
import pytest
import torch
from sklearn.kernel_ridge import KernelRidge
from sklearn.neighbors import NearestNeighbors
from torch.utils.data import TensorDataset

from tdahub.errors import ExplainerError
from tdahub.explainers import raw_rows
from tdahub.explainers.ngram import NgramLearner
from tdahub.explainers.raw_scores import KernelLearner, NeighbourLabels, WeightedOverlap

DRAW = torch.Generator().manual_seed(0)
X, QUERIES = torch.randn(24, 3, generator=DRAW).double().split([20, 4])
CLASSES, NUMBERS = torch.arange(20) % 3, X[:, 0] * X[:, 1] + 5
TARGETS = torch.tensor([0, 1, 2, 0])


def text(*rows):
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], batch_first=True)
    return {"input_ids": ids, "attention_mask": (ids > 0).long()}


def regression(rows, labels):
    gamma = 1 / (2 * torch.cdist(X, X).square().mean().item())
    return KernelRidge(alpha=0.3, kernel="rbf", gamma=gamma).fit(X[rows], labels[rows])


def test_the_kernel_learner_gives_what_a_refitted_regression_loses():
    centred, rows = NUMBERS - NUMBERS.mean(), torch.arange(20)
    whole = regression(rows, centred).predict(QUERIES)
    lost = np.stack([whole - regression(rows != i, centred).predict(QUERIES) for i in rows], 1)
    data, wanted = TensorDataset(X, NUMBERS), torch.tensor([9.0, 1, 9, 1])
    found = KernelLearner(None, data, width=2, measurement="output").explain(QUERIES, wanted)
    np.testing.assert_allclose(found, lost, atol=1e-9)
    # The error falls where the prediction moves towards the target.
    found = KernelLearner(None, data, width=2).explain(QUERIES, wanted)
    np.testing.assert_array_equal(found.sign(), np.sign(lost * [[1], [-1], [1], [-1]]))


def test_a_wrong_label_harms_its_neighbours_and_has_the_highest_self_influence():
    points, labels = X + 10 * CLASSES[:, None], CLASSES.clone()
    labels[3] = 1
    for cls, kwargs in ((KernelLearner, {"width": 0.1}), (NeighbourLabels, {"k": 3})):
        explainer = cls(None, TensorDataset(points, labels), **kwargs)
        assert explainer.self_influence().argmax() == 3
        assert explainer.explain(points[3:4], CLASSES[3:4]).argmin() == 3


@pytest.mark.parametrize("shift", [0, 1, -1])
def test_neighbours_votes_equal_those_that_scikit_learn_finds(shift):
    near = CLASSES[NearestNeighbors(n_neighbors=4).fit(X).kneighbors(return_distance=False)]
    votes = (near == (CLASSES[:, None] + shift) % 3).double().mean(1)
    if shift:
        votes -= (near == (CLASSES[:, None] - shift) % 3).double().mean(1)
    explainer = NeighbourLabels(None, TensorDataset(X, CLASSES), among="rows", k=4, shift=shift)
    torch.testing.assert_close(explainer.explain(QUERIES, TARGETS), votes.expand(4, -1))


def test_shared_tokens_count_once_by_their_rarity_and_odds():
    rows = [
        ({"input_ids": torch.tensor(ids)}, y)
        for ids, y in (([1, 2, 2], 0), ([2, 3], 0), ([2], 1), ([4], 1))
    ]
    query, one, two = (text([1, 2, 9], [4]), torch.tensor([0, 1])), log(5 / 2), log(5 / 4)
    by_rarity = [[one + two, two, two, 0], [0, 0, 0, one]]
    np.testing.assert_allclose(WeightedOverlap(None, rows).explain(*query), by_rarity)
    by_odds = [[2 + 3 / 2, 3 / 2, 0, 0], [0, 0, 0, 2]]
    np.testing.assert_allclose(
        WeightedOverlap(None, rows, rarity=0, link=1).explain(*query), by_odds
    )


@pytest.mark.parametrize("labels", [CLASSES, NUMBERS])
@pytest.mark.parametrize(("cls", "kwargs"), [(WeightedOverlap, {"link": 1}), (NeighbourLabels, {})])
def test_scores_against_a_query_do_not_depend_on_the_groups(monkeypatch, cls, kwargs, labels):
    whole = cls(None, TensorDataset(X, labels), **kwargs).explain(QUERIES, labels[:4])
    monkeypatch.setattr(raw_rows, "GROUP_ROWS", 6)
    explainer = cls(None, TensorDataset(X, labels), **kwargs)
    assert [len(group) for group in explainer._raw.groups] == [5] * 4
    torch.testing.assert_close(explainer.explain(QUERIES, labels[:4]), whole)


def test_rows_without_labels_get_distances_and_kernel_weights():
    data, none = TensorDataset(X, 0 * CLASSES), 0 * TARGETS
    found = NeighbourLabels(None, data, among="none").explain(QUERIES, none)
    torch.testing.assert_close(found, -torch.cdist(QUERIES, X).square())
    weights = regression(torch.arange(20), torch.eye(20).double()).predict(QUERIES)
    found = KernelLearner(None, data, width=2).explain(QUERIES, none)
    np.testing.assert_allclose(found, weights, atol=1e-9)
    with pytest.raises(ExplainerError, match="these rows have none"):
        WeightedOverlap(None, data, link=1)
    with pytest.raises(ExplainerError, match="these are none"):
        NgramLearner(None, data)


@pytest.mark.parametrize("order", [1, 2, 3])
def test_the_ngram_learner_equals_autograd_through_weighted_counts(order):
    rows, query = [[1, 2, 3, 2, 3], [1, 3, 2], [1, 2, 3, 4]], [1, 2, 3, 7, 2]
    weights, counts = torch.ones(3, 5, dtype=torch.float64, requires_grad=True), Counter()

    def contexts(tokens, t):
        return [tuple(([None] * 3 + tokens)[t + 3 - n : t + 3]) for n in range(order)]

    for i, row in enumerate(rows):
        for t in range(1, len(row)):
            for context in contexts(row, t):
                for key in (context, (context, row[t])):
                    counts[key] = counts[key] + weights[i, t]
    total = 0
    for t in range(1, len(query)):
        p = 1 / 4  # the tokens 2, 3 and 4, and any other
        for context in contexts(query, t):
            p = (counts[context, query[t]] + 2 * p) / (counts[context] + 2)
        total = total + p.log()
    (expected,) = torch.autograd.grad(total, weights)
    data = [({"input_ids": torch.tensor(row)}, torch.tensor(row)) for row in rows]
    explainer = NgramLearner(None, data, order=order, prior=2)
    asked = text(query), torch.tensor([query])
    torch.testing.assert_close(explainer.explain_tokens(*asked)[0], expected)
    torch.testing.assert_close(explainer.explain(*asked)[0], expected.sum(1))
