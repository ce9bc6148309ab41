"""A user's own transformers or peft model, on strings and on tokens."""

import shutil

import pytest
import torch
import transformers
from datasets import Dataset

from tdahub import Benchmark
from tdahub.errors import ConfigError, DataError
from tdahub.explainers import BM25, GradDot, TracIn
from tdahub.leaderboard import Leaderboard
from tdahub.training.checkpoint_files import checkpoint_paths, learning_rates
from tests.tiny_models import reviews, tiny_bert, tiny_gpt2

peft = pytest.importorskip("peft")
ROWS = reviews(40)
RECIPE = {"training": {"epochs": 1, "lr": 0.01, "batch_size": 20}}
LDS = {"task": "linear_datamodeling", "task_args": {"subsets": 3}}


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return tiny_bert(tmp_path_factory.mktemp("bert"))


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    return tiny_gpt2(tmp_path_factory.mktemp("gpt2"))


@pytest.fixture
def build(tmp_path, monkeypatch):
    monkeypatch.setenv("TDAHUB_HOME", str(tmp_path / "home"))

    def built(card, data, **objects):
        card = {"id": "own", "task": "class_detection", "bench_save_dir": tmp_path} | card
        return Benchmark.train(card, train_dataset=data, eval_dataset=data, workers=1, **objects)

    return built


def classifier(folder):
    return transformers.AutoModelForSequenceClassification.from_pretrained(folder)


def adapted(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, fan_in_fan_out=True)
    return peft.get_peft_model(model, config)


def tokenised(folder, **options):
    texts, labels = zip(*ROWS, strict=True)
    tokens = transformers.AutoTokenizer.from_pretrained(folder)(list(texts), **options)
    return Dataset.from_dict({"idx": range(len(ROWS)), "text": texts, "label": labels, **tokens})


def run_trainer(model, data, folder, collator, **arguments):
    from accelerate.state import AcceleratorState

    quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "logging_strategy": "no"}
    settings = transformers.TrainingArguments(
        folder, per_device_train_batch_size=20, learning_rate=0.03, **quiet, **arguments
    )
    try:
        transformers.Trainer(model, settings, collator, train_dataset=data).train()
    finally:
        AcceleratorState._reset_state(True)


def test_a_trainer_in_mixed_precision_builds_a_model_that_loads(build, bert, tmp_path):
    def fit(model, dataset, seed):
        options = {"bf16": True, "save_strategy": "no", "seed": seed}
        run_trainer(model, dataset.as_dicts(), tmp_path, dataset.collate, **options)

    built = build({}, tokenised(bert), model=lambda: classifier(bert), train_fn=fit)
    loaded = Benchmark.load_pretrained(built.path, model=classifier(bert))
    assert loaded.evaluate(GradDot)["score"] == built.evaluate(GradDot)["score"]


@pytest.mark.filterwarnings("ignore:The model from checkpoints")  # It has learnt little.
def test_a_trainers_folder_is_adopted_with_its_rates_in_the_order_of_steps(build, bert, tmp_path):
    model, data, folder = classifier(bert), tokenised(bert), tmp_path / "run"
    tokenizer = transformers.AutoTokenizer.from_pretrained(bert)
    collator = transformers.DataCollatorWithPadding(tokenizer)
    run_trainer(model, data, folder, collator, max_steps=12, save_steps=4)
    assert learning_rates(checkpoint_paths(folder)) == pytest.approx([0.02, 0.01, 0])
    bench = build({}, data, model=classifier(bert), checkpoints=folder)
    torch.testing.assert_close(bench.model.state_dict(), model.state_dict())
    queries = bench.queries()
    scores = TracIn(model, data, folder).explain(queries.inputs, queries.targets)
    assert bench.evaluate(TracIn)["score"] == pytest.approx(bench.score(scores)["score"])


def test_padded_tokens_plain_tokens_and_strings_train_the_same_model(build, bert):
    forms = [tokenised(bert), tokenised(bert, padding=True, padding_side="left"), ROWS]
    first, *others = (
        build(RECIPE | {"id": f"form{k}"}, data, model=lambda: classifier(bert))
        for k, data in enumerate(forms)
    )
    for other in others:
        torch.testing.assert_close(other.model.state_dict(), first.model.state_dict())


def test_an_adapters_outcomes_are_its_own_loss_on_the_answer(build, gpt2):
    data = [
        {"input_ids": ids, "labels": [-100] * 2 + ids[2:]} for ids in tokenised(gpt2)["input_ids"]
    ]
    bench = build(LDS | RECIPE, data, model=adapted(gpt2))
    row = {name: torch.tensor([values]) for name, values in data[0].items()}
    expected = -bench.model(**row).loss * (row["labels"] != -100).sum()
    assert bench._loaded.truth["logits"][0].item() == pytest.approx(expected.item(), rel=1e-4)
    assert -1 <= bench.evaluate(GradDot)["score"] <= 1
    assert {
        name.split(".")[-3] for name, w in bench.model.named_parameters() if w.requires_grad
    } == {
        "lora_A",
        "lora_B",
    }


def test_an_adapter_on_strings_uses_the_tokenizer_of_its_source(build, gpt2):
    data = [{"prompt": text, "completion": ["no", "yes"][label], "id": "a"} for text, label in ROWS]
    built = build(LDS | RECIPE, data, model=lambda: adapted(gpt2))
    with pytest.raises(ConfigError, match="Pass .* as model="):
        Benchmark.load_pretrained(built.path)
    loaded = Benchmark.load_pretrained(built.path, model=lambda: adapted(gpt2))
    assert loaded.train_dataset.texts[1] == (ROWS[1][0], "yes")
    for explainer in (BM25, GradDot):
        assert loaded.evaluate(explainer)["score"] == built.evaluate(explainer)["score"]


def test_a_board_passes_on_the_model_that_a_transformer_was_built_with(build, gpt2, tmp_path):
    data = [{"prompt": text, "completion": ["no", "yes"][label]} for text, label in ROWS]
    built = build(LDS | RECIPE, data, model=lambda: adapted(gpt2))
    board = Leaderboard.init(tmp_path / "board", [built])
    board.submit("dot", GradDot, model=lambda: adapted(gpt2))
    board.review()
    assert "dot" in str(board.show())


def test_a_pretrained_model_is_randomized_whole(build, gpt2):
    data = [(text, "yes") for text, _ in ROWS]
    bench = build(RECIPE | {"task": "model_randomization"}, data, model=lambda: adapted(gpt2))
    random = bench._loaded.model(bench.path / "random/model.safetensors").state_dict()
    for name, weight in bench.model.state_dict().items():
        assert weight.ndim < 2 or (weight.any() and not torch.equal(weight, random[name])), name
        assert weight.ndim < 2 or random[name].any(), name


def test_tokens_with_labels_of_another_length_are_refused(build, gpt2):
    with pytest.raises(DataError, match="one whole number for each token in labels"):
        build(LDS | RECIPE, [{"input_ids": [1, 2, 3], "labels": [4, 5]}], model=adapted(gpt2))


def test_conversations_from_python_are_read_as_a_files_are(build, gpt2, tmp_path):
    folder = shutil.copytree(gpt2, tmp_path / "chat")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.chat_template = "{% for m in messages %}{{ m.role }}: {{ m.content }}.{% endfor %}"
    tokenizer.save_pretrained(folder)
    turns = [("user", ROWS[0][0]), ("assistant", "good")]
    data = [{"messages": [{"role": role, "content": text} for role, text in turns]}] * 20
    bench = build(RECIPE | {"task": "top_k_cardinality"}, data, model=adapted(folder))
    _, targets = bench.train_dataset[0]
    assert "good" in tokenizer.decode(targets[targets >= 0])
    assert bench.checkpoints[-1].stat().st_size < 3000  # of the adapter alone


def t5():
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=30, decoder_start_token_id=0, **sizes)
    return transformers.T5ForConditionalGeneration(config)


def tagger():
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.BertConfig(vocab_size=30, intermediate_size=8, **sizes)
    return transformers.BertForTokenClassification(config)


@pytest.mark.parametrize(
    ("model", "labels"),
    [(t5, lambda ids: ids[::-1] * 2), (tagger, lambda ids: [x % 2 for x in ids])],
)
def test_tokens_of_an_encoder_decoder_or_a_tagger_give_its_own_loss(build, model, labels):
    rows = [list(range(3 + row, 5 + row + row % 3)) for row in range(20)]
    data = [{"input_ids": ids, "labels": labels(ids)} for ids in rows]
    bench = build(LDS | RECIPE, data, model=model)
    row = {name: torch.tensor([values]) for name, values in data[1].items()}
    expected = -bench.model(**row).loss * row["labels"].numel()
    assert bench._loaded.truth["logits"][1, 0].item() == pytest.approx(expected.item(), rel=1e-4)
    assert -1 <= bench.evaluate(GradDot)["score"] <= 1
