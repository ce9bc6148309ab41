import copy
import json
import shutil

import pytest
import torch

from tdahub import Benchmark, BenchmarkResult
from tdahub.benchmarks import Comparison
from tdahub.benchmarks.core.registry import task_for
from tdahub.benchmarks.downstream_eval import MRR, RecallAtK, TailPatch
from tdahub.benchmarks.tasks import tail_patch as tail_patch_steps
from tdahub.benchmarks.tasks.tail_patch import Steps
from tdahub.config.builtin import builtin_cards
from tdahub.config.card import load_card
from tdahub.data.text import facts
from tdahub.errors import ConfigError, MetricError
from tdahub.explainers import GradDot, Random
from tdahub.metrics import compute_metrics
from tests.browser import HOSTILE, browser, visit  # noqa: F401
from tests.data.test_facts import read
from tests.tiny_models import reviews, tiny_gpt2

SIZES = {"subjects": 4, "statements": 4, "mentions": 1, "sentences": 10, "min_queries": 4}
TASKS = {"mrr": {}, "recall_at_k": {"k": 2}, "tail_patch": {"k": 2, "step_size": 0.002}}
SENTENCES = list(dict.fromkeys(f"Then {text} ." for text, _ in reviews(40)))


@pytest.fixture(scope="module")
def card(tmp_path_factory):
    folder = tmp_path_factory.mktemp("facts")
    lines = [json.dumps({"text": f"{text} Too short ."}) for text in SENTENCES]
    (folder / "text.jsonl").write_text("\n".join(lines))
    rows = [row for f in facts.invent_facts(4, 4, 4, 42) for row in f.statements + f.mentions]
    pretrained = tiny_gpt2(folder / "gpt2", rows + SENTENCES, n_embd=48, initializer_range=0.1)
    model = {"pretrained": pretrained, "head": "causal_lm", "freeze": 1, "dropout": 0}

    def make(task, **changes):
        return {
            "id": task,
            "task": task,
            "task_args": SIZES | TASKS[task] | changes,
            "explanations_group": "tiny_facts",
            "seed": 42,
            "model": {"name": "transformers", "args": model},
            "training": {
                "optimizer": "adamw",
                "lr": 0.01,
                "epochs": 30,
                "batch_size": 18,
                "scheduler": "linear",
            },
            "train_dataset": {"source": str(folder / "text.jsonl")},
            "bench_save_dir": str(folder / "out"),
        }

    return make


@pytest.fixture(scope="module")
def benches(card):
    return {task: Benchmark.train(card(task)) for task in TASKS}


def log_prob(model, example):
    inputs, target = example
    loss = model(inputs["input_ids"][None], labels=target[None]).loss
    return -loss * (target != -100).sum()


def greedy(model, example):
    inputs, target = example
    guesses = model(inputs["input_ids"][None]).logits[0, :-1].argmax(1)
    return bool(((guesses == target[1:]) | (target[1:] == -100)).all())


def weights(model):
    return [weight.detach().view(torch.int32).clone() for weight in model.parameters()]


def same_bits(first, second):
    return all(torch.equal(a, b) for a, b in zip(first, second, strict=True))


def test_a_row_is_evidence_exactly_if_it_states_the_fact(benches):
    bench = benches["mrr"]
    queries, rows = bench.queries(), [text for _, text in bench.train_dataset.texts]
    planted = bench.train_dataset.transform_indices
    assert len(planted) == 16 * 5
    assert planted != list(range(10, 90))
    assert {row for index, row in enumerate(rows) if index not in planted} < set(SENTENCES)
    for query, flags in zip(queries.ids, bench.ground_truth(queries).relevant, strict=True):
        fact = read(" ".join(bench.eval_dataset.texts[query]))
        assert flags.nonzero()[:, 0].tolist() == [i for i in planted if read(rows[i]) == fact]


def test_the_queries_are_the_facts_that_only_the_tuned_model_knows(card, tmp_path):
    from transformers import AutoModelForCausalLM

    # A base model that always says one answer, and so is right about the facts that have it.
    config = copy.deepcopy(card("mrr")) | {"bench_save_dir": str(tmp_path)}
    pool = Benchmark.train(card("mrr")).eval_dataset
    base = AutoModelForCausalLM.from_pretrained(config["model"]["args"]["pretrained"]).eval()
    answer = next(target[-1] for _, target in pool if (target != -100).sum() == 1)
    with torch.no_grad():
        base.transformer.ln_f.weight.fill_(0.1)
        base.transformer.ln_f.bias.copy_(base.transformer.wte.weight[answer])
    shutil.copytree(config["model"]["args"]["pretrained"], tmp_path / "base")
    base.save_pretrained(tmp_path / "base")
    config["model"]["args"]["pretrained"] = str(tmp_path / "base")
    config["task_args"]["min_queries"] = 1
    bench = Benchmark.train(config)
    before, after = ({i for i in range(16) if greedy(m, pool[i])} for m in (base, bench.model))
    test, tune = (bench._loaded.truth[f"{split}_ids"].tolist() for split in ("test", "tune"))
    assert before & after
    assert len(after) < 16
    assert sorted(test + tune) == sorted(after - before)
    figures = bench.sanity_check()
    assert figures["base_fact_rate"] == len(before) / 16
    assert figures["tuned_fact_rate"] == len(after) / 16


def test_a_bundle_keeps_its_rows_when_the_wording_changes(benches, monkeypatch):
    bench = benches["mrr"]
    monkeypatch.setattr(facts, "RELATIONS", ())
    monkeypatch.setattr(facts, "_SENTENCE", None)
    loaded = MRR.load_pretrained(bench.path)
    assert loaded.train_dataset.texts == bench.train_dataset.texts
    assert loaded.eval_dataset.texts == bench.eval_dataset.texts


def test_three_benchmarks_share_one_model_and_one_pass(benches, tmp_path):
    assert [type(bench) for bench in benches.values()] == [MRR, RecallAtK, TailPatch]
    assert len({bench.checkpoints[-1].read_bytes() for bench in benches.values()}) == 1
    Benchmark.explain(benches["mrr"], GradDot, cache_dir=tmp_path)
    queries = benches["mrr"].queries()
    explainer = GradDot(benches["mrr"].model, benches["mrr"].train_dataset, measurement="log_prob")
    attributions = explainer.explain(queries.inputs, queries.targets)
    hits = benches["mrr"].ground_truth(queries).relevant.gather(1, (-attributions).argsort(1))
    scores = {}
    for task, bench in benches.items():
        cached = bench.evaluate(GradDot, cache_dir=tmp_path, use_cached_expl=True)
        assert cached["score"] == bench.score(attributions)["score"]
        scores[task] = cached["score"]
    assert scores["mrr"] == pytest.approx((1 / (1 + hits.byte().argmax(1))).mean())
    assert scores["recall_at_k"] == pytest.approx(hits[:, :2].any(1).double().mean())
    comparison = benches["tail_patch"].compare({"grad_dot": GradDot})
    assert comparison.results["grad_dot"]["score"] == scores["tail_patch"]
    assert comparison.difference("grad_dot", "random")[1] > 0


def test_the_built_in_cards_differ_only_in_how_they_score():
    cards = [task_for(load_card(builtin_cards()[f"wikitext_{t}"])).card.to_dict() for t in TASKS]
    for found in cards:
        del found["id"], found["task"], found["description"]
        for name in ("k", "step_size"):
            found["task_args"].pop(name, None)
    assert cards[0] == cards[1] == cards[2]


class TestTailPatch:
    @pytest.fixture
    def steps(self, benches):
        bench = benches["tail_patch"]
        return Steps(copy.deepcopy(bench.model), bench.train_dataset, bench.eval_dataset, 0.3)

    def test_the_score_is_that_of_an_optimizer_on_a_fresh_copy_for_every_step(self, benches):
        bench = benches["tail_patch"]
        queries, before = bench.queries(4), weights(bench.model)
        attributions = torch.rand(4, 90, generator=torch.Generator().manual_seed(0))
        attributions += bench.ground_truth(queries).relevant / 2
        expected = torch.zeros(4, dtype=torch.float64)
        for place, query in enumerate(queries.ids.tolist()):
            asked = bench.eval_dataset[query]
            for row in attributions[place].topk(2).indices.tolist():
                model = copy.deepcopy(bench.model)
                (-log_prob(model, bench.train_dataset[row])).backward()
                torch.optim.SGD(model.parameters(), 0.002).step()
                rise = log_prob(model, asked).exp() - log_prob(bench.model, asked).exp()
                expected[place] += rise.item() / 2
        with torch.inference_mode():
            result = TailPatch.load_pretrained(bench.path).score(attributions, 4)
        assert expected.abs().max() > 1e-3
        assert result.per_query["score"] == pytest.approx(expected, abs=2e-6)
        assert bench.score(attributions, 4) == result
        assert same_bits(weights(bench.model), before)
        assert bench._loaded.once(bench._loaded.task._steps)._model is not bench.model

    def test_weights_come_back_bit_for_bit_even_after_an_interrupt(self, steps, monkeypatch):
        before = weights(steps._model)
        first = steps.rises(torch.tensor([0, 1]), torch.tensor([5, 6]))
        assert first.all()
        assert same_bits(weights(steps._model), before)

        def interrupted(query):
            assert not same_bits(weights(steps._model), before)
            raise KeyboardInterrupt

        monkeypatch.setattr(steps, "_probability", interrupted)
        with pytest.raises(KeyboardInterrupt):
            steps.rises(torch.tensor([0]), torch.tensor([7]))
        assert same_bits(weights(steps._model), before)

    def test_a_row_takes_one_step_for_all_its_queries_and_none_when_asked_again(
        self, steps, monkeypatch
    ):
        taken, real = [], tail_patch_steps.Steps._stepped
        monkeypatch.setattr(steps, "_stepped", lambda row: taken.append(row) or real(steps, row))
        queries, rows = torch.tensor([0, 1, 2, 0]), torch.tensor([5, 5, 5, 6])
        first = steps.rises(queries, rows)
        assert torch.equal(steps.rises(queries.flip(0), rows.flip(0)), first.flip(0))
        assert taken == [5, 6]

    def test_its_truth_serves_the_other_metrics_and_theirs_is_refused(self, benches):
        queries = benches["mrr"].queries(3)
        truth = benches["tail_patch"].ground_truth(queries)
        assert compute_metrics("mrr", truth.relevant, truth) == {"score": 1}
        with pytest.raises(MetricError, match="tail_patch_rise needs a StepTruth"):
            benches["mrr"].score(truth.relevant, 3, metrics="tail_patch_rise")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"sentences": 500}, "sentences is 500, and .* has \\d+ sentences of 4 to 12 words"),
        ({"k": 91}, "more than the 90 training rows"),
        ({"statements": 5}, "statements"),
        ({"step_size": 0}, "step_size"),
    ],
)
def test_impossible_arguments_are_refused(card, tmp_path, changes, message):
    with pytest.raises(ConfigError, match=message):
        Benchmark.train(card("tail_patch", **changes) | {"bench_save_dir": str(tmp_path)})


def test_a_classifier_is_refused_and_so_are_queries_of_ones_own(card, make_card):
    with pytest.raises(ConfigError, match="Remove eval_dataset"):
        Benchmark.train(card("mrr") | {"eval_dataset": {"source": "a/b", "split": "test"}})
    with pytest.raises(ConfigError, match="mrr needs .* head: causal_lm"):
        Benchmark.train(make_card(task="mrr"))


def test_results_of_text_are_stored_grouped_and_measured_in_isolation(benches, tmp_path):
    metrics = ["latency", "setup_time", "peak_memory", "disk_use"]
    result = benches["mrr"].evaluate(Random, batch_size=3, metrics=metrics)
    assert result["latency"] > 0
    assert result["peak_memory"] > 0
    result.to_json(tmp_path / "r.json")
    assert BenchmarkResult.from_json(tmp_path / "r.json").to_dict() == result.to_dict()
    texts = benches["mrr"].eval_dataset.texts
    for relation, part in result.by("label").items():
        assert {read(" ".join(texts[query]))[0] for query in part.query_ids} == {relation}


def test_the_report_shows_text_as_text_and_marks_the_evidence(benches, visit, tmp_path):  # noqa: F811
    bench = MRR.load_pretrained(benches["mrr"].path)
    queries = bench.queries()
    relevant = bench.ground_truth(queries).relevant
    rows = relevant[0].nonzero()[:, 0].tolist()
    bench.train_dataset._texts[rows[0], 1] = HOSTILE
    comparison = Comparison({"oracle": bench.score(relevant)})
    comparison.to_html(tmp_path / "report.html")
    seen = visit(tmp_path / "report.html")
    first = seen.page.locator(".prose").first
    assert first.locator(".query bdi").inner_text() == " → ".join(
        bench.eval_dataset.texts[queries.ids[0]]
    )
    expected = [bench.train_dataset.texts[row][1] for row in rows]
    assert first.locator(".hit bdi").all_inner_texts() == expected
    assert first.locator("mark").all_inner_texts() == ["evidence"] * 4
    assert seen.page.locator("script, [onerror]").count() == 0
    assert seen.requests == seen.problems == []
    drawn = {text.get_text() for text in comparison.plot("gallery").axes[0].texts}
    assert set(expected[1:]) < drawn


def test_prompted_rows_have_the_same_tokens_and_are_learnt_from_the_answer_on(card, benches):
    bench = Benchmark.train(card("mrr", prompted=True) | {"id": "prompted"})
    answers = {fact.answer for fact in facts.invent_facts(4, 4, 1, 42)}
    rows, whole = bench.train_dataset, benches["mrr"].train_dataset
    for row, (prompt, completion) in enumerate(rows.texts):
        inputs, target = rows[row]
        assert torch.equal(inputs["input_ids"], whole[row][0]["input_ids"])
        assert bench.tokenizer.decode(target[target != -100]).strip() == completion
        is_invented = row in rows.transform_indices
        assert (bool(prompt), completion.split()[0] in answers) == (is_invented, is_invented)
