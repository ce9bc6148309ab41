"""max_tokens and blocks, against the tokenizer itself."""

import json

import pytest
import torch
from transformers import AutoTokenizer

from tdahub import Benchmark
from tdahub.errors import ConfigError, DataError
from tdahub.explainers import BM25, GradDot
from tests.tiny_models import reviews, tiny_bert, tiny_gpt2

REVIEWS = reviews(90)
LINES = [text for text, _ in REVIEWS]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pretrained")
    return {"classification": tiny_bert(folder / "bert"), "causal_lm": tiny_gpt2(folder / "gpt2")}


@pytest.fixture
def card(models, tmp_path):
    def make(rows, head="causal_lm", train=(), held_out=(), **keys):
        path = tmp_path / "rows.jsonl"
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        data = {"source": str(path), **keys}
        return {
            "id": "counted",
            "task": "top_k_cardinality",
            "model": {"name": "transformers", "args": {"pretrained": models[head], "head": head}},
            "training": {"epochs": 1},
            "train_dataset": data | {"limit": 10, **dict(train)},
            "eval_dataset": data | {"offset": 10, "limit": 5, **dict(held_out)},
            "bench_save_dir": str(tmp_path / "out"),
        }

    return make


def tokens(rows):
    return [inputs["input_ids"].tolist() for inputs, _ in rows]


def test_max_tokens_keeps_the_rows_that_fit_before_offset_and_limit_count(card, models):
    tokenizer = AutoTokenizer.from_pretrained(models["classification"])
    encoded = [(tokenizer(text).input_ids, label) for text, label in REVIEWS]
    most = sorted(len(ids) for ids, _ in encoded)[30]
    fitting = [(ids, label) for ids, label in encoded if len(ids) <= most]
    assert fitting[:10] != encoded[:10]
    config = card([{"text": x, "label": y} for x, y in REVIEWS], "classification", max_tokens=most)
    bench = Benchmark.train(config)
    for rows, expected in (bench.train_dataset, fitting[:10]), (bench.eval_dataset, fitting[10:15]):
        assert list(zip(tokens(rows), rows.labels.tolist(), strict=True)) == expected
    assert Benchmark.train(config).fingerprint == bench.fingerprint


@pytest.mark.parametrize("lines", [None, 7])
def test_blocks_are_the_joined_tokens_without_each_remainder(card, models, lines):
    tokenizer, expected = AutoTokenizer.from_pretrained(models["causal_lm"]), []
    for start in range(0, len(LINES), lines or len(LINES)):
        run = LINES[start : start + (lines or len(LINES))]
        joined = [token for line in run for token in tokenizer(f"{line}\n").input_ids]
        expected += [joined[k : k + 12] for k in range(0, len(joined) - 11, 12)]
    config = card([{"text": line} for line in LINES], blocks={"size": 12, "lines": lines})
    config["tune_dataset"] = config["eval_dataset"] | {"offset": 15, "limit": None}
    built = Benchmark.train(config)
    bench = Benchmark.load_pretrained(built.path)
    assert tokens(bench.train_dataset) + tokens(bench._loaded.data.pool) == expected
    assert bench.train_dataset[3][1].tolist() == [-100, *expected[3][1:]]
    assert bench.train_dataset.texts[3] == ("", tokenizer.decode(expected[3]))
    assert all(0 < bench.evaluate(method)["score"] <= 1 for method in (BM25, GradDot))
    assert Benchmark.train(config).fingerprint == built.fingerprint


def test_blocks_of_another_file_are_compared_with_the_training_rows(card, tmp_path, capsys):
    (tmp_path / "other.txt").write_text("\r\n".join(LINES))
    other = {"source": str(tmp_path / "other.txt"), "header": False, "offset": 8}
    bench = Benchmark.train(card([{"text": x} for x in LINES], held_out=other, blocks={"size": 12}))
    assert torch.equal(bench.eval_dataset[0][1], bench.train_dataset[8][1])
    assert "in the training data too: 2." in capsys.readouterr().err


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"max_tokens": 1}, "0 rows of .* have at most 1 tokens"),
        ({"max_tokens": 9999}, "max_tokens of .* is 9,999, and the model reads"),
        ({"blocks": {"size": 60, "lines": 1}}, "fills no block of 60 tokens"),
        ({"blocks": {"size": 8}, "min_words": 2}, "Remove min_words"),
        ({"blocks": {"size": 8}, "head": "classification"}, "blocks needs head: causal_lm"),
        ({"train": {"blocks": {"size": 8}}, "split": "train"}, "to all of the card's data sets"),
        ({"train": {"max_tokens": 30}}, "takes rows that are trained on"),
    ],
)
def test_a_count_that_cannot_be_met_is_refused(card, keys, message):
    rows = [{"text": x, "label": y} if "head" in keys else {"text": x} for x, y in REVIEWS]
    with pytest.raises((ConfigError, DataError), match=message):
        Benchmark.train(card(rows, **keys))


def test_rows_of_numbers_have_no_tokens(card):
    config = card([{"x": k % 7, "label": k % 2} for k in range(20)], max_tokens=5)
    config["model"] = {"name": "linear", "args": {"in_features": 1, "num_outputs": 2}}
    with pytest.raises(DataError, match="max_tokens of .* needs a transformers model"):
        Benchmark.train(config)
