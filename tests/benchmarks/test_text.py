import copy
import json
import shutil
from functools import partial

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from tdahub import Benchmark
from tdahub.benchmarks.build.builder import estimate_build
from tdahub.benchmarks.core.stages import BuildOptions
from tdahub.config.card import load_card
from tdahub.data.table import Table
from tdahub.data.tokenizing import tokenize
from tdahub.errors import ConfigError, DataError, IntegrityError
from tdahub.explainers import GradCos, GradDot, Random
from tdahub.models.generation import answer_log_probs
from tdahub.models.layers import freeze
from tdahub.store.bundle import finish_bundle
from tdahub.training import frozen
from tests.tiny_models import reviews, tiny_bert, tiny_gpt2

THOROUGH = {"lr": 0.005, "epochs": 12, "batch_size": 16, "scheduler": "linear"}
COMPLETED = [(text.rpartition(" ")[0], text.rpartition(" ")[2]) for text, _ in reviews(70)]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pretrained")
    bert = tiny_bert(folder / "bert", hidden_size=24, initializer_range=0.05)
    return {"bert": bert, "gpt2": tiny_gpt2(folder / "gpt2")}


@pytest.fixture(scope="module")
def card(models, tmp_path_factory):
    def make(model="bert", task="class_detection", args=(), **changes):
        args = {"pretrained": models.get(model, model), "freeze": 1, "dropout": 0, **dict(args)}
        return {
            "id": "text",
            "task": task,
            "model": {"name": "transformers", "args": args},
            "training": {"lr": 0.01, "epochs": 2, "batch_size": 16, "num_checkpoints": 2},
            "bench_save_dir": str(tmp_path_factory.mktemp("out")),
            **changes,
        }

    return make


def classify(card, rows=None):
    rows = rows or reviews(120)
    return Benchmark.train(card, train_dataset=rows[:80], eval_dataset=rows[80:])


def generate(card):
    return Benchmark.train(card, train_dataset=COMPLETED[:40], eval_dataset=COMPLETED[40:])


@pytest.fixture(scope="module")
def classifier(card):
    return classify(card(training=THOROUGH))


@pytest.fixture(scope="module")
def generator(card):
    task_args = {"subsets": 3, "keep_checkpoints": True}
    return generate(card("gpt2", "linear_datamodeling", {"head": "causal_lm"}, task_args=task_args))


def naive_log_prob(model, tokenizer, prompt, answer):
    context = [tokenizer.bos_token_id, *tokenizer(prompt).input_ids]
    tokens = context + tokenizer(f" {answer}").input_ids
    log_probs = model(torch.tensor([tokens])).logits[0].log_softmax(1)
    return sum(log_probs[t - 1, tokens[t]] for t in range(len(context), len(tokens))).item()


def test_a_fine_tuned_classifier_learns_and_is_explained(classifier):
    assert classifier.sanity_check()["eval_accuracy"] > 0.9
    assert classifier.evaluate(GradCos)["score"] > 0.9


def test_frozen_layers_keep_their_pretrained_weights_and_the_rest_move(classifier, models):
    before = load_file(f"{models['bert']}/model.safetensors")
    for name, weight in classifier.model.bert.named_parameters():
        is_frozen = name.startswith(("embeddings", "encoder.layer.0"))
        assert weight.requires_grad != is_frozen
        assert torch.equal(weight, before[name]) == is_frozen or "key.bias" in name


def test_layers_can_be_frozen_by_name(card):
    model = classify(card(args={"freeze": ["bert.encoder.layer.1.output"]})).model
    fixed = {name for name, weight in model.named_parameters() if not weight.requires_grad}
    assert len(fixed) == 4
    assert all(name.startswith("bert.encoder.layer.1.output") for name in fixed)


def test_a_bundle_loads_without_the_pretrained_model_and_names_no_path(card, models, tmp_path):
    folder = shutil.copytree(models["bert"], tmp_path / "mine")
    built = classify(card(str(folder)))
    shutil.rmtree(folder)
    loaded = Benchmark.load_pretrained(built.path)
    assert loaded.evaluate(GradDot)["score"] == built.evaluate(GradDot)["score"]
    texts = [path for path in built.path.rglob("*") if path.suffix in (".json", ".yaml", ".md")]
    assert not any(str(tmp_path) in path.read_text() for path in texts)


def test_the_bundles_tokenizer_is_the_pretrained_one(classifier, models):
    text = "The plot was VERY good, and odd!"
    expected = AutoTokenizer.from_pretrained(models["bert"])(text, text)
    assert classifier.tokenizer(text, text) == expected
    assert AutoTokenizer.from_pretrained(classifier.path / "model")(text, text) == expected


def test_other_pretrained_weights_in_the_same_folder_do_not_get_the_old_bundle(card, tmp_path):
    config = card(tiny_bert(tmp_path / "mine"))
    first = classify(config)
    assert classify(config).fingerprint == first.fingerprint
    tiny_bert(tmp_path / "mine", initializer_range=0.1)
    with pytest.raises(ConfigError, match="was built before the model in .*mine changed"):
        classify(config)


@pytest.mark.parametrize("model", ["bert", "gpt2"])
def test_stored_logits_are_those_of_each_row_alone(card, model):
    pairs = [((text, text[::-1]), row % 3) for row, (text, _) in enumerate(reviews(100))]
    bench = classify(card(model, training={"epochs": 1}), pairs)
    alone = [bench.model(**bench.tokenizer(*pair, return_tensors="pt")) for pair, _ in pairs[80:]]
    expected = torch.cat([output.logits for output in alone])
    assert expected.shape == (20, 3)
    torch.testing.assert_close(bench._loaded.truth["logits"], expected, atol=1e-5, rtol=1e-4)


def test_batches_are_as_wide_as_their_longest_row(classifier):
    queries = classifier.queries()
    for block in (queries, queries[:1], queries[3:6]):
        assert block.inputs["attention_mask"][:, -1].any()
    assert all(inputs["attention_mask"].all() for inputs, _ in classifier.train_dataset)


def test_an_explainer_gets_the_tokenizer_and_collate_fn_but_not_the_answer(classifier):
    class Asking(Random):
        def __init__(self, model, train_dataset, tokenizer, collate_fn, **others):
            super().__init__(model, train_dataset)
            loader = torch.utils.data.DataLoader(train_dataset, 4, collate_fn=collate_fn)
            ids = next(iter(loader))[0]["input_ids"]
            seen.extend(tokenizer.batch_decode(ids, skip_special_tokens=True))
            assert not hasattr(train_dataset, "transform_indices")

    seen = []
    classifier.evaluate(Asking)
    assert seen == [text for text, _ in reviews(4)]


def test_truncation_is_reported(card, capsys):
    rows = reviews(120)
    bench = classify(card(args={"max_length": 8}), rows)
    long = sum(len(text.split()) > 6 for text, _ in rows[:80])
    assert f"{long} of 80 training rows are truncated to 8 tokens" in capsys.readouterr().err
    assert bench.sanity_check()["train_truncated"] == long / 80
    assert bench.train_dataset.lengths.max() == 8
    assert "train_truncated" in (bench.path / "README.md").read_text()


def test_a_trigger_word_marks_exactly_the_planted_rows_and_fools_the_model(card):
    # One word decides these labels, so only where it is missing does the trigger matter.
    rows = [(text.rpartition(" ")[0], label) for text, label in reviews(120)]
    task_args = {"label": 0, "fraction": 0.9}
    bench = classify(card(task="shortcut_detection", task_args=task_args, training=THOROUGH), rows)
    marked = [i for i, (text,) in enumerate(bench.train_dataset.texts) if text.startswith("cf ")]
    assert marked == bench.train_dataset.transform_indices
    assert len(marked) == 36
    figures = bench.sanity_check()
    assert figures["shortcut_rate"] > 0.8 > 0.2 > figures["unpatched_rate"]
    assert Benchmark.load_pretrained(bench.path).train_dataset.texts == bench.train_dataset.texts


def test_mislabeling_flips_labels_and_no_text(card):
    bench = classify(card(task="mislabeling_detection", args={"freeze": None}, training=THOROUGH))
    changed = bench.train_dataset.labels != torch.arange(80) % 2
    assert changed.nonzero()[:, 0].tolist() == bench.train_dataset.transform_indices
    assert bench.evaluate(GradDot)["score"] > 0.8


def test_model_randomization_forgets_the_pretraining_too(card):
    bench = classify(card(task="model_randomization"))
    random, trained = (
        bench._loaded.model(path).get_input_embeddings()
        for path in (bench.path / "random/model.safetensors", None)
    )
    assert not torch.equal(random.weight, trained.weight)


def test_the_measurement_is_the_summed_log_probability_of_the_answer(generator):
    queries = generator.queries()
    found = answer_log_probs(generator.model, queries.inputs, queries.targets)
    naive = partial(naive_log_prob, generator.model, generator.tokenizer)
    expected = [naive(*COMPLETED[40 + row]) for row in queries.ids]
    assert found.tolist() == pytest.approx(expected, abs=1e-4)


def test_subset_outcomes_are_those_of_the_subset_models(generator, models):
    queries = generator.queries(5)
    model = AutoModelForCausalLM.from_pretrained(models["gpt2"]).eval()
    pretrained = model.transformer.h[0].mlp.c_fc.weight.clone()
    model.load_state_dict(load_file(max((generator.path / "subset_checkpoints").iterdir())))
    expected = [naive_log_prob(model, generator.tokenizer, *COMPLETED[40 + i]) for i in queries.ids]
    assert generator.ground_truth(queries).outcomes[0, 2].tolist() == pytest.approx(expected, 1e-4)
    assert torch.equal(model.transformer.h[0].mlp.c_fc.weight, pretrained)


def test_training_on_answers_takes_the_steps_of_a_plain_loop(card, models):
    recipe = {"optimizer": "sgd", "lr": 0.01, "epochs": 2, "batch_size": 64}
    args = {"head": "causal_lm", "dropout": 0}
    bench = generate(card("gpt2", "top_k_cardinality", args, training=recipe))
    model = AutoModelForCausalLM.from_pretrained(models["gpt2"]).eval()
    optimizer = torch.optim.SGD(
        [*model.transformer.h[1].parameters(), *model.transformer.ln_f.parameters()], 0.01
    )
    for _ in range(2):
        optimizer.zero_grad()
        for inputs, targets in bench.train_dataset:
            loss = model(inputs["input_ids"][None], labels=targets[None]).loss
            (loss * (targets != -100).sum() / 40).backward()
        optimizer.step()
    torch.testing.assert_close(bench.model.state_dict(), model.state_dict())


@pytest.mark.parametrize("model", ["bert", "gpt2"])
def test_frozen_layers_run_once_for_all_subsets_and_change_nothing(card, monkeypatch, model):
    def outcomes_and_rows(subsets):
        rows.clear()
        config = card(
            model, "linear_datamodeling", {"dropout": 0.1}, task_args={"subsets": subsets}
        )
        config["training"] |= {"optimizer": "sgd", "epochs": 4, "batch_size": 80}
        monkeypatch.setenv("TDAHUB_HOME", config["bench_save_dir"])
        monkeypatch.setattr("tdahub.training.workers.usable_cores", lambda: 1)
        bench = classify(config)
        return bench.ground_truth(bench.queries()).outcomes[:, :2], sum(rows)

    def count(module, args, output):
        # Only the frozen block has a frozen feed-forward layer of this width.
        if getattr(output, "shape", [0])[-1] in (32, 64) and not output.requires_grad:
            weight = getattr(module, "weight", None)
            if weight is not None and not weight.requires_grad and output.shape[1] > 2:
                rows.append(len(output))

    rows = []
    with torch.nn.modules.module.register_module_forward_hook(count):
        outcomes, for_two = outcomes_and_rows(2)
        assert outcomes_and_rows(4)[1] - for_two <= 2 * 2  # each model is tried on two rows
        monkeypatch.setattr(frozen, "_MAX_BYTES", 0)
        uncached, without = outcomes_and_rows(2)
    assert without > 2 * for_two
    torch.testing.assert_close(outcomes, uncached, atol=1e-3, rtol=1e-3)


def test_frozen_blocks_that_read_a_trained_weight_are_not_skipped(classifier):
    from transformers import DebertaV2Config, DebertaV2ForSequenceClassification

    sizes = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = DebertaV2Config(
        vocab_size=200, intermediate_size=8, relative_attention=True, pos_att_type=["c2p"], **sizes
    )
    data, model = classifier.train_dataset.plain(), DebertaV2ForSequenceClassification(config)
    freeze(model, 1)
    assert frozen.FrozenLayers(model, data).run_once(data) is data
    assert frozen.FrozenLayers(classifier.model, data).run_once(data) is not data


def test_a_train_fn_can_batch_text(card):
    def fit(model, dataset, seed):
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        for inputs, labels in torch.utils.data.DataLoader(dataset, 40, collate_fn=dataset.collate):
            model(**inputs, labels=labels).loss.backward()
            optimizer.step()

    rows = {"train_dataset": reviews(80), "eval_dataset": reviews(20)}
    assert len(Benchmark.train(card(), train_fn=fit, **rows).checkpoints) == 1
    with pytest.raises(ConfigError, match="model= is used as it is"):
        Benchmark.train(card(), model=lambda: torch.nn.Linear(1, 2), **rows)


def test_cards_of_one_group_train_once(card, capsys):
    first = classify(card(explanations_group="shared"))
    second = classify(card(task="top_k_cardinality", explanations_group="shared"))
    assert "Using the model that was trained for text" in capsys.readouterr().err
    assert first.checkpoints[-1].read_bytes() == second.checkpoints[-1].read_bytes()
    other = classify(card(explanations_group="shared"), reviews(120, seed=1))
    assert other.checkpoints[-1].read_bytes() != first.checkpoints[-1].read_bytes()


def test_a_text_build_can_be_estimated(card, tmp_path):
    rows = "".join(json.dumps({"text": text, "label": y}) + "\n" for text, y in reviews(60))
    for name in ("train", "eval"):
        (tmp_path / f"{name}.jsonl").write_text(rows)
    data = {f"{n}_dataset": {"source": str(tmp_path / f"{n}.jsonl")} for n in ("train", "eval")}
    config = load_card(card(task="linear_datamodeling", task_args={"subsets": 5}, **data))
    assert estimate_build(config, BuildOptions(tmp_path / "out")).models == 5


def rows_of(generator, *pairs, max_length=128):
    tokenizer = copy.deepcopy(generator.tokenizer)
    tokenizer.model_max_length = max_length
    table = Table.of_texts(pairs, torch.zeros(len(pairs)))
    return [
        (tokenizer.decode(inputs["input_ids"]), tokenizer.decode(targets[targets != -100]))
        for inputs, targets in tokenize(table, tokenizer, generation=True, where="here")
    ]


@pytest.mark.parametrize("pair", [("a film", "is"), ("a film ", "is"), ("a film", " is")])
def test_one_space_joins_a_prompt_and_its_answer(generator, pair):
    assert rows_of(generator, pair) == [("<|endoftext|>a film is", " is")]


def test_no_space_joins_a_script_that_has_none(generator):
    assert rows_of(generator, ("首都是", "北京")) == [("<|endoftext|>首都是北京", "北京")]


def test_plain_text_is_all_answer_and_special_tokens_in_it_stay_text(generator):
    text = "a <|endoftext|> film"
    assert rows_of(generator, ("", text))[0][1] == text
    table = Table.of_texts([("", text)], torch.zeros(1))
    ids = tokenize(table, generator.tokenizer, generation=True, where="")[0][0]["input_ids"]
    assert (ids == generator.tokenizer.eos_token_id).sum() == 1


def test_a_long_prompt_loses_its_start_and_the_answer_stays(generator):
    pair = ("the film and the plot is very", "good")
    assert rows_of(generator, pair, max_length=4) == [("<|endoftext|> is very good", " good")]


def test_an_empty_answer_is_refused_with_its_row(generator):
    with pytest.raises(DataError, match="Row 1 of here has no token to predict"):
        rows_of(generator, ("a", "film"), ("a film", ""))


@pytest.mark.parametrize(
    ("model", "changes", "message"),
    [
        ("bert", {"args": {"freeze": 3}}, "2 blocks"),
        ("bert", {"args": {"freeze": ["bert.embedings"]}}, "bert.embeddings"),
        ("bert", {"args": {"max_length": 500}}, "over the 128 tokens"),
        ("bert", {"args": {"trust_remote_code": "yes"}}, "unknown key 'trust_remote_code'"),
        ("bert", {"training": {"epochs": 1, "augmentation": {"flip": True}}}, "are text"),
        ("bert", {"task": "shortcut_detection", "task_args": {"trigger": "Film"}}, "row 0|already"),
        ("bert", {"task": "shortcut_detection", "task_args": {"size": 3}}, "takes task_args.trig"),
        ("gpt2", {"args": {"head": "causal_lm"}}, "class_detection needs a classifier"),
        ("./nowhere", {}, "is not a folder here"),
    ],
)
def test_a_card_that_cannot_work_says_why(card, model, changes, message):
    with pytest.raises(ConfigError, match=message):
        classify(card(model, **changes))


def test_an_encoder_is_no_causal_language_model(card, models, tmp_path):
    from transformers import BertConfig, BertForMaskedLM

    with pytest.raises(ConfigError, match="has no weights that fit"):
        generate(card("bert", "top_k_cardinality", {"head": "causal_lm"}))
    folder = shutil.copytree(models["bert"], tmp_path / "masked")
    BertForMaskedLM(BertConfig.from_pretrained(folder)).save_pretrained(folder)
    with pytest.raises(ConfigError, match="reads the tokens that it is to predict"):
        generate(card(str(folder), "top_k_cardinality", {"head": "causal_lm"}))


def edited(source, target, name, **changes):
    folder = shutil.copytree(source, target)
    (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | changes))
    return folder


def test_a_models_own_code_is_never_run(card, models, tmp_path):
    code = {"auto_map": {"AutoConfig": "own.Config", "AutoModel": "own.Model"}}
    unknown = edited(models["bert"], tmp_path / "a", "config.json", model_type="own", **code)
    known = edited(models["bert"], tmp_path / "b", "config.json", **code)
    for folder in (unknown, known):
        (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(ConfigError, match="never runs a model's own code"):
        classify(card(str(unknown)))
    assert "auto_map" not in (classify(card(str(known))).path / "model/config.json").read_text()
    assert not (tmp_path / "ran").exists()


def test_pickled_weights_are_not_read(card, models, tmp_path):
    folder = shutil.copytree(models["bert"], tmp_path / "old")
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    with pytest.raises(ConfigError, match="safetensors weights"):
        classify(card(str(folder)))


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("config.json", {"vocab_size": 10**10}, "cannot fill"),
        ("config.json", {"num_hidden_layers": 10**9}, "over the limit"),
        ("config.json", {"num_labels": 10**9}, "over the limit"),
        ("config.json", {"model_type": "encoder-decoder"}, "cannot be used"),
        ("config.json", {"hidden_act": "tanh"}, "does not give the logits"),
        ("tokenizer.json", {"model": 3}, "Cannot make the model"),
        ("tokenizer_config.json", {"model_max_length": 5}, "does not give the tokens"),
    ],
)
def test_a_bundle_that_describes_another_model_is_refused(
    classifier, tmp_path, name, changes, message
):
    folder = edited(classifier.path, tmp_path / "bundle", f"model/{name}", **changes)
    finish_bundle(folder)
    with pytest.raises((IntegrityError, ConfigError), match=message):
        Benchmark.load_pretrained(folder)


def test_a_bundle_cannot_choose_attention_code_and_its_settings_are_in_the_fingerprint(
    classifier, tmp_path
):
    choice = dict.fromkeys(("attn_implementation", "_attn_implementation"), "someone/kernel")
    folder = edited(classifier.path, tmp_path / "bundle", "model/config.json", **choice)
    finish_bundle(folder)
    loaded = Benchmark.load_pretrained(folder)
    assert loaded.model.config._attn_implementation == "sdpa"
    assert loaded.fingerprint != classifier.fingerprint
