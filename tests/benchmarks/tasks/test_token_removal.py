"""Removal by token, against autograd's shares and a plain training loop."""

import pytest
import torch
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM

from tdahub import Benchmark, Explainer
from tdahub.errors import ConfigError, MetricError
from tdahub.explainers import BM25, GradDot, Unrolled
from tdahub.leaderboard import Leaderboard
from tests.benchmarks.pretrained_cards import build
from tests.tiny_models import reviews, tiny_llama, tiny_t5

ROWS, K, LR, EPOCHS, QUERIES = 12, 3, 0.02, 3, 2
PAIRS = [{"prompt": text[:3].strip(), "completion": text[3:].strip()} for text, _ in reviews(20)]
COLUMNS = {"input": "prompt", "label": "completion"}


def terms_of(model, inputs, targets):
    """``[B, T]``: the loss of predicting each target."""
    logits = model(**inputs).logits[:, :-1]
    return torch.nn.functional.pad(
        cross_entropy(logits.mT, targets[:, 1:], reduction="none"), (1, 0)
    )


class ByRow(Explainer):
    """The dot products of gradients at the last norm."""

    def explain(self, test_data, targets):
        return self.explain_tokens(test_data, targets).sum(2)

    def explain_tokens(self, test_data, targets, rows=None):
        def gradients(losses):
            weight, basis = self.model.model.norm.weight, torch.eye(len(losses))
            return torch.autograd.grad(losses, weight, basis, is_grads_batched=True)[0]

        terms = terms_of(self.model, *self.train_dataset.take(torch.arange(ROWS)))
        asked = gradients(terms_of(self.model, test_data, targets).sum(1))
        return (asked @ gradients(terms.flatten()).T).unflatten(1, terms.shape)


class ByToken(ByRow):
    has_token_scores = True


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny_llama(tmp_path_factory.mktemp("llama"))


def removal(folder, llama, training=(), head="causal_lm", **args):
    recipe = {"optimizer": "sgd", "lr": LR, "epochs": EPOCHS, "batch_size": ROWS, **dict(training)}
    args = {"k": K, "unit": "token", "run": "fixed", **args}
    card = {"task": "counterfactual_removal", "task_args": args, "training": recipe}
    return build(folder, llama, PAIRS, COLUMNS, card, head=head)


@pytest.fixture(scope="module")
def bench(tmp_path_factory, llama):
    return removal(tmp_path_factory.mktemp("out"), llama)


def falls(bench, llama, removed):
    """Train by hand, with the labels that `removed` ``[Q, N, T]`` marks at −100."""
    inputs, labels = bench.train_dataset.take(torch.arange(ROWS))
    queries = bench.queries(QUERIES)

    def log_probs(labels):
        model = AutoModelForCausalLM.from_pretrained(llama)
        optimizer = torch.optim.SGD(model.parameters(), LR)
        for _ in range(EPOCHS):
            optimizer.zero_grad()
            terms_of(model, inputs, labels).sum(1).mean().backward()
            optimizer.step()
        return -terms_of(model, queries.inputs, queries.targets).sum(1).detach()

    without = torch.stack([log_probs(labels.masked_fill(mask, -100)) for mask in removed])
    return (log_probs(labels) - without.diagonal()).tolist()


def shares_of(bench):
    queries, labels = bench.queries(QUERIES), bench.train_dataset.take(torch.arange(ROWS))[1]
    explainer = ByToken(bench.model, bench.train_dataset)
    return explainer.explain_tokens(queries.inputs, queries.targets), labels != -100


@pytest.mark.parametrize("args", [{}, {"run": "fresh", "seeds": 2}])
def test_the_score_is_the_fall_with_the_top_labels_ignored(tmp_path, llama, args):
    bench = removal(tmp_path, llama, **args)
    shares, _ = shares_of(bench)
    top = shares.flatten(1).topk(K).indices
    removed = torch.zeros_like(shares).flatten(1).scatter(1, top, 1).bool().view_as(shares)
    result = bench.evaluate(ByToken, max_eval_n=QUERIES)
    assert result.per_query["score"].tolist() == pytest.approx(
        falls(bench, llama, removed), abs=1e-4
    )
    assert result["score"] > 0.01 + abs(result["random_removal"])


def test_without_token_scores_a_seeded_few_of_the_top_rows_tokens_go(bench, llama, monkeypatch):
    shares, is_term = shares_of(bench)
    scores = torch.zeros(QUERIES, ROWS).index_fill(1, is_term.sum(1).argmax(), 1)
    monkeypatch.setattr(ByRow, "explain", lambda _, __, targets: scores[: len(targets)])
    kind, masks = type(bench._loaded.task), []
    retrained = kind._retrained
    monkeypatch.setattr(kind, "_retrained", lambda *a: masks.append(a[2]) or retrained(*a))
    result = bench.evaluate(ByRow, max_eval_n=QUERIES)
    random, own = masks
    assert (~random).sum(1).tolist() == [0, K, K, K, K, K]
    removed = torch.zeros_like(shares).bool().masked_scatter(is_term, ~own)
    assert removed.sum(2).equal(K * scores.long())
    assert not removed[0].equal(removed[1])
    assert result.per_query["score"].tolist() == pytest.approx(
        falls(bench, llama, removed), abs=1e-4
    )
    assert bench.score(scores, QUERIES)["score"] == result["score"]


def test_cached_and_given_token_scores_give_the_same_result(bench, tmp_path):
    shares, is_term = shares_of(bench)
    expected = bench.score(shares[:, is_term], QUERIES)["score"]
    for cached in (False, True):
        options = {"cache_dir": tmp_path, "use_cached_expl": cached, "max_eval_n": QUERIES}
        assert bench.evaluate(ByToken, **options)["score"] == expected
    assert bench.score(shares.sum(2), QUERIES)["score"] != expected


def test_a_built_in_method_is_scored_by_its_tokens(bench):
    found = bench.evaluate(GradDot, {"layers": ["model.norm"]}, max_eval_n=QUERIES)
    assert found["score"] == bench.evaluate(ByToken, max_eval_n=QUERIES)["score"]


def test_a_report_shows_each_row_by_its_highest_token(bench, tmp_path):
    comparison = bench.compare({"mine": ByToken, "bm25": BM25}, max_eval_n=QUERIES, baselines=False)
    shares, is_term = shares_of(bench)
    highest = shares.masked_fill(~is_term, -torch.inf).amax(2)
    torch.testing.assert_close(comparison.results["mine"]._sample.rows, highest)
    comparison.to_html(tmp_path / "report.html")
    assert "top k tokens" in (tmp_path / "report.html").read_text()


def test_batches_that_lose_every_term_still_train(tmp_path, llama):
    count = int(shares_of(removal(tmp_path, llama))[1].sum())
    (tmp_path / "one").mkdir()
    training = {"batch_size": 1, "epochs": 1, "lr": 1e-4}
    bench = removal(tmp_path / "one", llama, training, k=count // 4, run="fresh", seeds=2)
    for first in torch.eye(ROWS):
        assert bench.score(first[None], 1)["score"] != 0


@pytest.mark.parametrize(
    ("change", "message"),
    [(lambda x: x.roll(-1, 2), "position that has no target"), (lambda x: x[..., 1:], "Q, N, T")],
)
def test_shares_at_other_positions_are_refused(bench, change, message):
    class Shifted(ByToken):
        def explain_tokens(self, test_data, targets, rows=None):
            return change(super().explain_tokens(test_data, targets))

    with pytest.raises(MetricError, match=f"Shifted.explain_tokens.*{message}"):
        bench.evaluate(Shifted, max_eval_n=1)


def test_what_has_no_tokens_to_remove_is_refused(bench, llama, make_card, tmp_path):
    with pytest.raises(ConfigError, match="takes scores by row"):
        Leaderboard.init(tmp_path / "board", [bench])
    with pytest.raises(ConfigError, match=r"would remove all \d+ training tokens"):
        removal(tmp_path, llama, k=1000)
    card = make_card(task="counterfactual_removal", task_args={"k": 1, "unit": "token"})
    with pytest.raises(ConfigError, match="needs head: causal_lm"):
        Benchmark.train(card)


def test_an_audit_sets_the_winner_against_token_counts_and_the_pretrained_weights(bench, llama):
    audit = bench.audit(["grad_dot"], max_eval_n=1, tune=False)
    assert {"ngram_learner", "kernel_learner", "weighted_overlap"} < audit.scores.keys()
    queries, start = bench.queries(1), AutoModelForCausalLM.from_pretrained(llama)
    terms = GradDot(start, bench.train_dataset).explain_tokens(queries.inputs, queries.targets)
    expected = bench.score(terms[:, bench.train_dataset.loss_terms()], max_eval_n=1)["score"]
    assert audit.scores["untrained_grad_dot"]["score"] == pytest.approx(expected)


def unrolled(bench, **arguments):
    trainers = []

    class Asks(ByRow):
        def __init__(self, trainer, **given):
            super().__init__(**given)
            trainers.append(trainer)

        def explain(self, test_data, targets):
            return torch.rand(len(targets), ROWS)

    bench.evaluate(Asks, max_eval_n=1)
    options = {"trainer": trainers[0], "measurement": "log_prob", **arguments}
    return Unrolled(bench.model, bench.train_dataset, **options)


def test_unrolled_gives_each_token_the_derivative_in_its_weight(tmp_path, llama):
    bench = removal(tmp_path, llama, {"micro_batch_size": 5})
    rows, queries = bench.train_dataset.take(torch.arange(ROWS)), bench.queries(QUERIES)
    model = AutoModelForCausalLM.from_pretrained(llama, attn_implementation="eager")
    weights, shares = dict(model.named_parameters()), torch.ones(rows[1].shape, requires_grad=True)

    def call(**inputs):
        return torch.func.functional_call(model, weights, (), inputs)

    for _ in range(EPOCHS):
        loss = (terms_of(call, *rows) * shares).sum(1).mean()
        grads = torch.autograd.grad(loss, list(weights.values()), create_graph=True)
        weights = {n: w - LR * grad for (n, w), grad in zip(weights.items(), grads, strict=True)}
    measured = -terms_of(call, queries.inputs, queries.targets).sum(1)
    expected = torch.stack([torch.autograd.grad(x, shares, retain_graph=True)[0] for x in measured])
    found = unrolled(bench).explain_tokens(queries.inputs, queries.targets)
    assert (found - expected).norm() < 1e-3 * expected.norm()
    top = expected.flatten(1).topk(K).indices
    removed = torch.zeros_like(found).flatten(1).scatter(1, top, 1).bool().view_as(found)
    result = bench.evaluate(Unrolled, max_eval_n=QUERIES)
    assert result.per_query["score"].tolist() == pytest.approx(
        falls(bench, llama, removed), abs=1e-4
    )


def test_unrolled_members_shares_of_an_encoder_decoders_row_add_up_to_its_score(tmp_path):
    bench = removal(tmp_path, tiny_t5(tmp_path / "t5"), head="seq2seq_lm", unit="row")
    method, queries = unrolled(bench, members=2), bench.queries(QUERIES)
    shares = method.explain_tokens(queries.inputs, queries.targets, rows=[7, 2])
    scores = method.explain(queries.inputs, queries.targets)[:, [7, 2]]
    assert shares.shape[1:] == bench.train_dataset.take(torch.tensor([7, 2]))[1].shape
    assert (shares.sum(2) - scores).norm() < 1e-3 * scores.norm()
