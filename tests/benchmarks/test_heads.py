import json
from functools import partial

import pytest
import torch
import transformers
from PIL import Image
from torch.nn import functional as F
from typer.testing import CliRunner

from tdahub import Benchmark
from tdahub._randomness import seeded
from tdahub.cli import app
from tdahub.data.given_table import text_table_of
from tdahub.errors import ConfigError, DataError
from tdahub.explainers import Random
from tests.benchmarks.pretrained_cards import assert_is_autograd, build, own_log_prob
from tests.tiny_models import DECODER, reviews, tiny_bert, tiny_t5, tiny_vision, word_tokenizer

TEXTS = [text for text, _ in reviews(18)]
PAIRS = [{"prompt": text[:12].strip(), "completion": text[12:].strip() or "a"} for text in TEXTS]


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return tiny_bert(tmp_path_factory.mktemp("bert"))


@pytest.mark.parametrize("args", [{"freeze": 1}, {"lora": {"r": 2}}])
def test_an_encoder_decoder_reads_the_prompt_and_is_measured_on_the_answer(tmp_path, args):
    bench = build(tmp_path, tiny_t5(tmp_path / "t5"), PAIRS, head="seq2seq_lm", **args)
    inputs, target = bench.train_dataset[0]
    assert inputs["input_ids"].tolist() == bench.tokenizer(PAIRS[0]["prompt"]).input_ids
    assert target.tolist() == bench.tokenizer(PAIRS[0]["completion"]).input_ids
    assert_is_autograd(bench, own_log_prob)


def test_each_choice_is_paired_with_its_question(bert, tmp_path):
    choices = ["good", "very bad", "dull"]
    rows = [
        {"question": x, "choices": choices, "answer": "ABC"[k % 3]} for k, x in enumerate(TEXTS)
    ]
    bench = build(tmp_path, bert, rows, head="multiple_choice", freeze=1)
    inputs, target = Benchmark.load_pretrained(bench.path).train_dataset[2]
    expected = bench.tokenizer([TEXTS[2]] * 3, choices, padding=True)
    assert ({name: x.tolist() for name, x in inputs.items()}, target) == (dict(expected), 2)
    assert_is_autograd(bench, own_log_prob)
    given = [{"question": x, "choices": choices, "label": k % 3} for k, x in enumerate(TEXTS)]
    table = text_table_of(given, "rows", "choices", "classes", templated=False)
    assert table.texts[2].tolist() == [TEXTS[2], *choices]


def test_a_words_first_token_has_its_tag(bert, tmp_path):
    words = [["zip", *text.split()] for text in TEXTS]
    rows = [{"tokens": x, "tags": ["B", *"O" * (len(x) - 2), "E"]} for x in words]
    tune = {"tune_dataset": {"source": str(tmp_path / "tune.jsonl")}}
    (tmp_path / "tune.jsonl").write_text(json.dumps({"tokens": "a film", "tags": "O E"}))
    bench = build(tmp_path, bert, rows, card=tune, head="token_classification", freeze=1)
    expected = [-100, 0, -100, -100, *[2] * (len(words[0]) - 2), 1, -100]
    assert Benchmark.load_pretrained(bench.path).train_dataset[0][1].tolist() == expected
    assert 0 < bench.sanity_check()["eval_tag_accuracy"] <= 1
    assert len(bench.compare({"random": Random}).results) > 1  # with the baselines
    assert_is_autograd(bench, own_log_prob)


def test_a_text_may_have_several_classes(bert, tmp_path):
    rows = [{"text": x, "label": [w for w in ("a", "film", "is") if w in x.split()]} for x in TEXTS]
    bench = build(tmp_path, bert, rows, card={"objective": "multi_label"})

    def log_prob(model, inputs, target):
        return -F.binary_cross_entropy_with_logits(model(**inputs).logits, target, reduction="sum")

    assert bench.model.config.num_labels == 3
    assert_is_autograd(bench, log_prob)


def image_card(folder, **data):
    pixels = torch.randint(256, (18, 10, 12, 3), generator=torch.Generator().manual_seed(0)).byte()
    for row, image in enumerate(pixels):
        (place := folder / ("train" if row < 12 else "eval") / "ab"[row % 2]).mkdir(
            parents=True, exist_ok=True
        )
        Image.fromarray(image.numpy()).save(place / f"{row:02}.png")
    return {f"{x}_dataset": {"source": str(folder / x), **data} for x in ("train", "eval")}


@pytest.mark.parametrize(
    ("kind", "args"), [("dinov2", {"freeze": 1, "lora": {}}), ("vit", {}), ("resnet", {})]
)
def test_an_image_model_reads_what_its_own_processor_gives(tmp_path, kind, args):
    folder = tiny_vision(tmp_path / "model", kind)
    card = image_card(tmp_path)
    built = build(tmp_path, folder, [], card=card, head="image_classification", **args)
    bench = Benchmark.load_pretrained(built.path)
    processor = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")
    with Image.open(tmp_path / "train/a/00.png") as image:
        expected = processor(image, return_tensors="pt").pixel_values[0]
    assert torch.equal(bench.train_dataset[0][0], expected)
    assert_is_autograd(bench, lambda model, x, y: -model(x, labels=y).loss)


def test_image_size_scales_the_preprocessing_and_normalising_twice_is_refused(tmp_path):
    folder, args = tiny_vision(tmp_path / "model"), {"head": "image_classification"}
    card = image_card(tmp_path, transforms=[{"normalize": {"mean": 0.5, "std": 0.5}}])
    with pytest.raises(DataError, match="Remove normalize"):
        build(tmp_path, folder, [], card=card, **args)
    bench = build(tmp_path, folder, [], card=image_card(tmp_path), image_size=8, **args)
    assert bench.train_dataset[0][0].shape == (3, 8, 8)


@pytest.mark.parametrize("kind", ["gemma3", "qwen3_5", "mamba2"])
def test_a_composite_or_infinite_config_gives_the_saved_models_logits(tmp_path, kind):
    tokens = word_tokenizer(folder := tmp_path / "model")
    eyes = {"hidden_size": 8, "intermediate_size": 8}
    settings = {
        "gemma3": {
            "text_config": DECODER | tokens,
            "vision_config": eyes | {"num_hidden_layers": 1, "num_attention_heads": 2},
        },
        "qwen3_5": {
            "text_config": DECODER | tokens | {"layer_types": ["full_attention"] * 2},
            "vision_config": eyes | {"depth": 1, "num_heads": 2, "out_hidden_size": 16},
        },
        "mamba2": {"hidden_size": 8, "num_heads": 2, "head_dim": 8, "n_groups": 1, "state_size": 4}
        | {"num_hidden_layers": 1, "chunk_size": 4, **tokens},
    }[kind]
    head = "AutoModelForCausalLM" if kind == "mamba2" else "AutoModelForImageTextToText"
    with seeded(0):
        config = transformers.AutoConfig.for_model(kind, **settings)
        saved = getattr(transformers, head).from_config(config).eval()
    saved.save_pretrained(folder)
    card = {"task": "top_k_cardinality", "task_args": {}, "training": {"lr": 1e-12, "epochs": 1}}
    bench = build(tmp_path, folder, PAIRS, card=card, head="causal_lm")
    ids = torch.tensor([[5, 9, 7]])
    torch.testing.assert_close(bench.model(ids).logits, saved(ids).logits)


@pytest.mark.parametrize(
    ("card", "head", "message"),
    [
        ({"objective": "tagging"}, "classification", "go together"),
        ({}, "seq2seq_lm", "Its heads are classification, causal_lm, multiple_choice"),
    ],
)
def test_a_head_that_does_not_fit_is_refused(bert, tmp_path, card, head, message):
    with pytest.raises(ConfigError, match=message):
        build(tmp_path, bert, PAIRS, card=card, head=head)


def test_the_truth_of_a_segmentation_follows_the_queries_tags(tmp_path):
    images = torch.randn(16, 1, 3, 3, generator=torch.Generator().manual_seed(0))
    tags = (images[:, 0] > 0).long()

    def outcomes(name, asked):
        card = {"id": name, "task": "linear_datamodeling", "task_args": {"subsets": 2}}
        card |= {"training": {"lr": 0.5, "epochs": 8}, "bench_save_dir": tmp_path}
        rows = {"train_dataset": (images[:8], tags[:8]), "eval_dataset": (images[8:], asked)}
        model = partial(torch.nn.Conv2d, 1, 2, 1)
        bench = Benchmark.train(card, model=model, objective="tagging", workers=1, **rows)
        return bench.ground_truth(bench.queries()).outcomes

    assert (outcomes("right", tags[8:]) > outcomes("wrong", 1 - tags[8:])).all()


def test_init_does_not_take_multiple_choice_for_classification(tmp_path):
    rows = [{"question": text, "choices": ["a", "b"], "label": k} for text, k in reviews(30)]
    (path := tmp_path / "rows.json").write_text(json.dumps(rows))
    result = CliRunner().invoke(app, ["init", str(path), "--out", str(tmp_path / "card.yaml")])
    assert "head: multiple_choice" in str(result.exception)
