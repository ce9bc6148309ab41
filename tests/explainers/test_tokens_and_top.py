"""Scores by token, the highest rows, and ASTRA."""

import copy

import pytest
import torch
from torch.nn.functional import cross_entropy

from tdahub.data.text.padding import collate
from tdahub.errors import ExplainerError
from tdahub.explainers import (
    ASTRA,
    EKFAC,
    DataInf,
    GradCos,
    GradDot,
    Influence,
    KernelTRAK,
    LoGra,
    Random,
    Similarity,
    TracIn,
    TrackStar,
)
from tdahub.gradients import index
from tests.explainers.hard_models import make_case, save_history
from tests.explainers.naive import assert_close
from tests.explainers.test_model_kinds import case as kind_case
from tests.explainers.text_models import alone, as_examples, make_text_case, padded, prepadded

LINEAR = [
    (GradDot, {"temperature": 2}),
    (GradCos, {}),
    (TracIn, {}),
    (EKFAC, {}),
    (DataInf, {}),
    (KernelTRAK, {}),
    (KernelTRAK, {"proj_dim": 32}),
    (LoGra, {"rank": 3}),
    (TrackStar, {"rank": 3}),
    (ASTRA, {"steps": 3}),
    (Influence, {"solver": "cg", "layers": "transformer.ln_f"}),
]


@pytest.mark.parametrize(("cls", "options"), LINEAR)
def test_a_rows_shares_add_up_to_its_score(cls, options, tmp_path):
    c, rows = make_text_case("gpt2"), [7, 0, 12, 7]
    paths = save_history(c.model, tmp_path, [0.5, 2])[1] if cls in (TracIn, KernelTRAK) else None
    explainer, queries = cls(c.model, c.data, paths, **options), padded(c.queries[:2], "left")
    shares = explainer.explain_tokens(*queries, rows=rows)
    assert shares.shape == (2, 4, max(len(c.data[row][1]) for row in rows))
    assert_close(shares.sum(2), explainer.explain(*queries)[:, rows], 1e-6)


def test_a_share_is_autograds_product_with_that_one_term_and_zero_elsewhere():
    c = make_text_case("gpt2")
    explainer = GradDot(c.model, prepadded(c.data, "left"), batch_size=4)
    found = explainer.explain_tokens(*padded(c.queries))
    expected = torch.zeros(5, 13, max(len(target) for _, target in c.data)).double()
    for row, (inputs, target) in enumerate(c.data):
        logits = alone(c.model, inputs).logits[0]
        for place in (target[1:] != -100).nonzero()[:, 0] + 1:
            term = -cross_entropy(logits[place - 1], target[place])
            grads = torch.autograd.grad(term, list(c.model.parameters()), retain_graph=True)
            expected[:, row, place] = c.query_measure @ torch.cat([g.flatten() for g in grads])
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("name", ["lora", "t5_lora", "tokens", "prompt_tuning"])
def test_a_share_is_what_ignoring_its_target_takes_from_the_score(name):
    c = kind_case(name)
    queries = collate(c.data[:2])
    shares = GradDot(c.model, c.data, **c.options).explain_tokens(*queries, [1])
    changed = copy.deepcopy(c.data)
    place = int((changed[1][1] != -100).nonzero()[-1])
    changed[1][1][place] = -100
    whole, less = (GradDot(c.model, x, **c.options).explain(*queries) for x in (c.data, changed))
    assert_close(shares[:, 0, place], (whole - less)[:, 1], 1e-3)


def test_shares_that_do_not_exist_are_refused():
    class Squared(GradDot):
        def explain(self, test_data, targets):
            return super().explain(test_data, targets) ** 2

    c, bert = make_text_case("gpt2"), make_text_case("bert")
    for cls, case, rows, message in [
        (Similarity, c, None, "Similarity has no scores by token"),
        (Squared, c, None, "Squared has no scores by token"),
        (GradDot, bert, None, "a row has only one"),
        *((GradDot, c, rows, "from 0 to 12") for rows in ([13], [-1], [0.5], [], 3, [True])),
    ]:
        with pytest.raises(ExplainerError, match=message):
            cls(case.model, case.data).explain_tokens(*padded(case.queries), rows)
    own = Squared(bert.model, bert.data)
    assert_close(own.self_influence(), GradDot(bert.model, bert.data).self_influence() ** 2)
    top = Squared(c.model, c.data).top(*padded(c.queries), k=2)[0]
    assert_close(top, Squared(c.model, c.data).explain(*padded(c.queries)).topk(2).values)


@pytest.mark.parametrize(("cls", "options"), [*LINEAR[:-1], (Similarity, {}), (Random, {})])
def test_top_is_the_top_of_explain(cls, options, monkeypatch):
    monkeypatch.setattr(index, "_SHARD_TOKENS", 20)
    monkeypatch.setattr("tdahub.gradients.plan._CHUNK_ROWS", 2)
    c = make_text_case("gpt2", True)
    explainer = cls(c.model, c.data, **options, **({} if cls is Random else {"batch_size": 2}))
    queries = padded(c.queries)
    whole = explainer.explain(*queries)
    for k in (3, 100):
        scores, rows = explainer.top(*queries, k=k)
        assert rows.equal(whole.topk(min(k, 13)).indices)
        assert_close(scores, whole.gather(1, rows))


def test_astra_converges_to_influence():
    c = make_case("mlp", 60)
    errors = []
    for steps, minibatch in [(20, 15), (600, 15), (900, 60)]:
        explainer = ASTRA(c.model, c.data, steps=steps, minibatch=minibatch)
        found = explainer.explain(*c.queries)
        exact = Influence(c.model, c.data, damping=1)
        exact._prepare()
        exact.set_damping(explainer._inverse.shift / exact._solver.ridge.shift)
        expected = exact.explain(*c.queries)
        errors.append(float((found - expected).norm() / expected.norm()))
    start = EKFAC(c.model, c.data).explain(*c.queries)
    assert (start - expected).norm() / expected.norm() > errors[0] > 3 * errors[1]
    assert errors[1] < 0.05
    assert errors[2] < 1e-4


def test_astra_refuses_steps_that_diverge():
    c = make_case("mlp", 60)
    with pytest.raises(ExplainerError, match="diverged. Lower step_size"):
        ASTRA(c.model, c.data, step_size=50).explain(*c.queries)


def test_shares_follow_checkpoints_that_change_frozen_layers_and_rows_without_an_answer(tmp_path):
    c = make_text_case("gpt2")
    model, data = copy.deepcopy(c.model).float(), copy.deepcopy(c.data)
    data[4][1].fill_(-100)
    paths, queries = save_history(model, tmp_path, [0.5, 2])[1], padded(c.queries[:2])
    for cls, history in ((TracIn, paths), (GradCos, None)):
        explainer = cls(model, as_examples(data), history, layers="transformer.h.1")
        scores = explainer.explain(*queries)
        assert_close(explainer.explain_tokens(*queries).sum(2), scores, 1e-4)
