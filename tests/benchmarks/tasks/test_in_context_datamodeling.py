import csv
import math
import random

import pytest
import torch
from scipy.stats import spearmanr

from tdahub import Benchmark, explainers
from tdahub.benchmarks.ground_truth import InContextDatamodeling
from tdahub.errors import (
    CacheError,
    ConfigError,
    DataError,
    EvaluatorError,
    ExplainerError,
    IntegrityError,
)
from tdahub.evaluators import ApiConfig, api_to_generative_model
from tdahub.explainers import BM25, LeaveOneOut, Random, SameLabel
from tests.completions_server import completions_server
from tests.tiny_models import reviews, tiny_gpt2

WORDS = ["bad", "good"]
TRAIN = [(f"{text} {'!' * 2**row}", label) for row, (text, label) in enumerate(reviews(6))]
QUERIES = reviews(5, seed=1)
OUTCOMES = (2 + 8) * len(QUERIES)


def additive(prompt, outputs):
    """Each example adds its marks: for the answer that it has, and against the other."""
    *examples, _ = prompt.split("\n")
    return sum(e.count("!") * (1 if e.endswith(outputs[0]) else -1) for e in examples)


def opposite(prompt, outputs):
    return -additive(prompt, outputs)


@pytest.fixture
def card(tmp_path):
    def make(train=TRAIN, queries=QUERIES, columns=("text", "label"), changes=(), **task_args):
        specs = {}
        for role, rows in (("train_dataset", train), ("eval_dataset", queries)):
            with (path := tmp_path / f"{role}.csv").open("w", newline="", encoding="utf-8") as file:
                csv.writer(file).writerows([columns, *rows])
            specs[role] = {"source": str(path), "input": list(columns[:-1]), "label": columns[-1]}
        args = {"template": "{text} = {answer}", "separator": "\n", "labels": WORDS, "subsets": 8}
        return {
            "id": "prompted",
            "task": "in_context_datamodeling",
            "task_args": args | task_args,
            "model": {"name": "mine"},
            "bench_save_dir": str(tmp_path / "out"),
            **specs,
            **dict(changes),
        }

    return make


def attributions(bench, cls=LeaveOneOut):
    queries = bench.queries()
    return cls(bench.model, bench.train_dataset).explain(queries.inputs, queries.targets)


def test_leave_one_out_recovers_an_additive_model_and_scores_one(card):
    bench = Benchmark.train(card(), evaluator=additive)
    assert type(bench) is InContextDatamodeling
    queries = bench.queries()
    signs = torch.where(queries.targets[:, None] == bench.train_dataset.labels, 1, -1)
    effects = signs * 2.0 ** torch.arange(6).double()
    truth = bench.ground_truth(queries)
    assert truth.masks.sum(1).tolist() == [3] * 8
    assert torch.equal(truth.outcomes[0], truth.masks.double() @ effects.T)
    assert torch.equal(attributions(bench), effects)
    assert bench.evaluate(LeaveOneOut, batch_size=3)["score"] == pytest.approx(1)
    sums = truth.masks.double() @ (signs > 0).double().T
    ranks = [spearmanr(a, b)[0] for a, b in zip(sums.T, truth.outcomes[0].T, strict=True)]
    assert bench.evaluate(SameLabel).per_query["score"].tolist() == pytest.approx(ranks)
    figures = bench.sanity_check()
    assert (figures["mean_score_of_label_1"], figures["worst_score"]) == (21, -21)
    assert (figures["mean_score"], figures["mean_score_without_examples"]) == (-21 / 5, 0)


def test_a_bundle_loads_and_scores_without_its_evaluator(card):
    built = Benchmark.train(card(), evaluator=additive)
    bench = Benchmark.load_pretrained(built.path)
    assert bench.score(attributions(built))["score"] == pytest.approx(1)
    assert bench.sanity_check() == built.sanity_check()
    for cls in (BM25, Random):
        assert bench.evaluate(cls)["score"] == built.evaluate(cls)["score"]
    with pytest.raises(ExplainerError, match="evaluator="):
        bench.evaluate(LeaveOneOut)


def test_methods_that_need_weights_say_that_they_do_not_apply(card):
    bench = Benchmark.train(card(), evaluator=additive)
    others = set(explainers.__all__) - {"Explainer", "BM25", "Random", "SameLabel", "LeaveOneOut"}
    others -= {"Gradients", "GradientBatch", "GradientOptions", "Embedding"}
    for name in others:
        with pytest.raises(ExplainerError, match="learns in context|real-valued inputs"):
            bench.evaluate(getattr(explainers, name))


def test_leave_one_out_refuses_a_trained_model():
    with pytest.raises(ExplainerError, match="in_context_datamodeling"):
        LeaveOneOut(torch.nn.Linear(1, 2), [])


@pytest.mark.parametrize(
    ("columns", "rows", "args", "expected"),
    [
        (
            ("a", "b", "label"),
            [("é {answer}", "<pad> 東", 0), ("x\ny", "z", 1)],
            {"template": "{text_pair}|{text}: {answer}.", "instruction": "Go."},
            ("Go.\n<pad> 東|é {answer}: bad.\nz|x\ny: good.\n<pad> 東|é {answer}:", [" bad"]),
        ),
        (
            ("prompt", "completion"),
            [("thé", "東 京"), ("two", "2")],
            {"labels": None, "template": "{text}\n{answer}"},
            ("thé\n東 京\ntwo\n2\nthé\n", ["東 京"]),
        ),
    ],
)
def test_text_reaches_the_prompt_as_it_is(card, columns, rows, args, expected):
    seen = []
    bench = Benchmark.train(
        card(rows, rows, columns, **args), evaluator=lambda *case: seen.append(case) or len(case[0])
    )
    assert seen[0] == expected
    assert bench.evaluate(LeaveOneOut)["score"] == pytest.approx(1)
    assert math.isfinite(bench.evaluate(BM25)["score"])


def test_an_interrupted_build_repeats_only_a_few_checks(card, tmp_path):
    calls = []

    def stopping(*case):
        calls.append(case)
        if len(calls) == 33:
            raise KeyboardInterrupt
        return additive(*case)

    with pytest.raises(KeyboardInterrupt):
        Benchmark.train(card(), evaluator=stopping)
    with next(tmp_path.rglob(".outcomes.part")).open("a") as journal:
        journal.write("[6, 2, 1")
    with pytest.raises(ConfigError, match="begun with another evaluator"):
        Benchmark.train(card(), evaluator=opposite)
    resumed = Benchmark.train(card(), evaluator=stopping)
    assert len(calls) == OUTCOMES + 1 + 6 + 6
    elsewhere = card(changes={"bench_save_dir": str(tmp_path / "whole")})
    assert resumed.fingerprint == Benchmark.train(elsewhere, evaluator=additive).fingerprint
    assert not list(resumed.path.glob(".*"))


def test_another_evaluator_is_never_taken_for_the_bundles(card):
    path = Benchmark.train(card(), evaluator=additive).path
    with pytest.raises(IntegrityError, match="not the one"):
        Benchmark.train(card(), evaluator=opposite)
    with pytest.raises(IntegrityError, match="not the one"):
        Benchmark.load_pretrained(path, evaluator=opposite).evaluate(LeaveOneOut)


@pytest.mark.parametrize("measurement", ["score", "log_prob", "margin"])
def test_evaluators_are_told_apart_however_narrow_their_range(card, measurement):
    def sure(salt, error=0.0):
        return lambda prompt, _: 0.99 + random.Random(salt + prompt).random() / 200 + error

    given = card(measurement=measurement)
    Benchmark.train(given, evaluator=sure("a"))
    Benchmark.train(given, evaluator=sure("a", 1e-5))
    with pytest.raises(IntegrityError, match="not the one"):
        Benchmark.train(given, evaluator=sure("b"))


def test_a_random_evaluator_builds_with_a_notice(card, capsys):
    rng = random.Random(0)
    Benchmark.train(card(), evaluator=lambda *_: rng.random())
    assert "cannot be checked" in capsys.readouterr().err


def test_the_cache_tells_evaluators_apart_that_agree_on_the_truth(card, tmp_path):
    def unless_one_is_left_out(prompt, outputs):
        return (opposite if prompt.count("\n") == 5 else additive)(prompt, outputs)

    path = Benchmark.train(card(), evaluator=additive).path
    first, again, other = (
        Benchmark.load_pretrained(path, evaluator=each)
        for each in (additive, additive, unless_one_is_left_out)
    )
    first.evaluate(LeaveOneOut, cache_dir=tmp_path / "cache")
    cached = {"cache_dir": tmp_path / "cache", "use_cached_expl": True}
    assert again.evaluate(LeaveOneOut, **cached)["score"] == pytest.approx(1)
    with pytest.raises(CacheError, match="the model"):
        other.evaluate(LeaveOneOut, **cached)


def test_a_cards_own_model_gives_the_outcomes(card, tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    folder = tiny_gpt2(tmp_path / "gpt2", n_positions=256)
    spec = {"name": "transformers", "args": {"pretrained": folder, "head": "causal_lm"}}
    bench = Benchmark.train(card(changes={"model": spec}, measurement="log_prob"))
    model = AutoModelForCausalLM.from_pretrained(folder)
    tokenizer, queries = AutoTokenizer.from_pretrained(folder), bench.queries()
    text, label = QUERIES[queries.ids[1]]

    def log_prob(rows):
        prompt = "".join(f"{TRAIN[row][0]} = {WORDS[TRAIN[row][1]]}\n" for row in rows)
        logits = model(**tokenizer(f"{prompt}{text} =", return_tensors="pt")).logits[0, -1]
        return logits.log_softmax(0)[tokenizer.encode(f" {WORDS[label]}")].item()

    truth = bench.ground_truth(queries)
    expected = [log_prob(mask.nonzero()[:, 0]) for mask in truth.masks]
    assert truth.outcomes[0, :, 1].tolist() == pytest.approx(expected, abs=1e-4)
    effect = log_prob(range(6)) - log_prob([0, 1, 3, 4, 5])
    assert float(attributions(bench)[1, 2]) == pytest.approx(effect, abs=1e-4)
    tiny_gpt2(folder, n_positions=256, initializer_range=0.4)
    with pytest.raises(IntegrityError, match="not the one"):
        Benchmark.train(card(changes={"model": spec}, measurement="log_prob"))


def test_a_bundle_built_through_an_api_holds_no_address_or_key(card, tmp_path, capsys):
    pytest.importorskip("openai")
    with completions_server() as server:
        config = ApiConfig(server.url, "sk-made-up", cache_dir=tmp_path / "replies")
        bench = Benchmark.train(card(subsets=4), evaluator=api_to_generative_model("m", config))
        assert f"{len(server.requests)} requests to send" in capsys.readouterr().err
        result = bench.evaluate(LeaveOneOut, cache_dir=tmp_path / "cache")
    assert result["score"] > 0.5
    result.to_json(tmp_path / "result.json")
    written = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert b"sk-made-up" not in written
    assert b"127.0.0.1" not in written


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"template": "{text}"}, ConfigError, "{answer} once"),
        ({"template": "{text} {label} {answer}"}, ConfigError, "{label}"),
        ({"template": r"{text}\n{answer}"}, ConfigError, "double quotes"),
        ({"template": "{text} {text_pair} {answer}"}, ConfigError, "Remove {text_pair}"),
        ({"labels": [False, True]}, ConfigError, "in quotes"),
        ({"labels": ["a", " a"]}, ConfigError, "must differ"),
        ({"train": [*TRAIN, ("so so", 2)]}, ConfigError, "class 2"),
        ({"alpha": 0.01}, ConfigError, "Change alpha"),
        ({"changes": {"training": {"epochs": 1}}}, ConfigError, "Remove training"),
        ({"measurement": "log_prob"}, EvaluatorError, "measurement to score"),
        ({"labels": None, "train": [("", "a"), ("b", "c")]}, DataError, "no prompt"),
    ],
)
def test_bad_cards_are_refused(card, arguments, error, message):
    with pytest.raises(error, match=message.replace("{", r"\{")):
        Benchmark.train(card(**arguments), evaluator=additive)


def test_label_words_must_be_in_the_order_of_named_classes(card):
    named = [[(text, WORDS[label]) for text, label in rows] for rows in (TRAIN, QUERIES)]
    with pytest.raises(ConfigError, match="write the class 'bad' as 'Good'"):
        Benchmark.train(card(*named, labels=["Good", "Bad"]), evaluator=additive)


def test_a_card_without_a_model_asks_for_an_evaluator(card):
    with pytest.raises(ConfigError, match="evaluator="):
        Benchmark.train(card())
