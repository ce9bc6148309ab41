import numpy as np
import pytest
import torch
from sklearn.metrics import average_precision_score

from tdahub import Benchmark
from tdahub.config.builtin import builtin_cards
from tdahub.config.documents import read_yaml
from tdahub.errors import ConfigError
from tdahub.explainers import EKFAC
from tests.tiny_models import reviews, tiny_bert

SEVERAL = {"triggers": 2, "decoys": 3, "size": 1, "min_queries": 2}


def rows_of(dataset):
    inputs, labels = zip(*dataset, strict=True)
    return torch.stack(inputs).flatten(1), torch.tensor(labels)


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    card = read_yaml(builtin_cards()["digits_multi_shortcut_detection"])
    return Benchmark.train(card | {"bench_save_dir": str(tmp_path_factory.mktemp("out"))})


@pytest.fixture(scope="module")
def marks(bench, digits):
    """The pixels of triggers, which only relabelled rows have, and those of decoys."""
    inputs, labels = rows_of(bench.train_dataset)
    clean, true_labels = rows_of(digits("class_detection").train_dataset)
    painted, relabelled = inputs != clean, labels != true_labels
    assert (inputs[painted] == 1).all()
    assert relabelled.nonzero()[:, 0].tolist() == bench.train_dataset.transform_indices
    assert labels[relabelled].tolist() == [0] * round(int((true_labels != 0).sum()) / 10)
    decoys = painted[~relabelled].any(0)
    return painted.any(0) & ~decoys, decoys


def test_a_querys_truth_is_the_rows_that_show_its_trigger(bench, marks):
    queries, inputs = bench.queries(None), rows_of(bench.train_dataset)[0]
    shown, asked = inputs[:, marks[0]] == 1, queries.inputs.flatten(1)[:, marks[0]] == 1
    assert shown.sum(0).tolist() == [27] * 4
    assert shown.sum(1).max() == 1
    assert (asked.sum(1) == 1).all()
    assert torch.equal(bench.ground_truth(queries).relevant, (asked[:, None] & shown).any(2))


def test_decoys_are_on_half_of_every_class_and_of_the_queries(bench, marks):
    inputs, labels = rows_of(bench.train_dataset)
    assert marks[1].sum() == 12
    for rows in (*(inputs[labels == c] for c in range(10)), bench.queries().inputs.flatten(1)):
        assert (rows[:, marks[1]] == 1).float().mean() == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize("split", ["test", "tune"])
def test_queries_are_balanced_however_few_and_fooled_by_their_trigger_alone(bench, marks, split):
    every = bench.queries(None, split=split)
    asked = (every.inputs.flatten(1)[:, marks[0]] == 1).cumsum(0)
    assert (asked.amax(1) - asked.amin(1)).max() == 1
    assert len(asked[-1].unique()) == 1
    few = bench.queries(6, split=split)
    assert (few.ids.tolist(), few.max_eval_n) == (every.ids[:6].tolist(), 6)
    assert (bench.model(every.inputs).argmax(1) == 0).all()
    assert (bench.model(every.inputs.flatten(1) * ~marks[0]).argmax(1) != 0).all()


def test_only_the_rows_of_its_own_trigger_fool_a_query(bench):
    queries = bench.queries(100)
    relevant = bench.ground_truth(queries).relevant
    fooled = bench.retrain(~relevant[:1], queries)[0, 0] > 0
    own = (relevant == relevant[0]).all(1)
    assert fooled[own].float().mean() < 0.1
    assert fooled[~own].float().mean() > 0.9


def test_pixels_within_the_label_lose_to_a_method_that_attributes(bench):
    queries, (inputs, labels) = bench.queries(40), rows_of(bench.train_dataset)
    cosines = torch.cosine_similarity(queries.inputs.flatten(1)[:, None], inputs, dim=2)
    pairs = zip(bench.ground_truth(queries).relevant, cosines + 2 * (labels == 0), strict=True)
    assert np.mean([average_precision_score(*pair) for pair in pairs]) < 0.4
    assert bench.evaluate(EKFAC, {"temperature": 10}, max_eval_n=40)["score"] > 0.7


def test_a_tune_dataset_gets_triggers_and_a_bundle_loads_with_the_same_rows(make_card):
    tune = {"source": "builtin:digits", "split": "test", "offset": 200}
    training = {"lr": 0.1, "epochs": 15}
    card = make_card(task="shortcut_detection", task_args=SEVERAL, training=training)
    built = Benchmark.train(card | {"tune_dataset": tune})
    loaded = Benchmark.load_pretrained(built.path)
    queries = loaded.queries(None, split="tune")
    assert queries.ids.min() >= 200
    assert torch.equal(queries.inputs, built.queries(None, split="tune").inputs)
    assert torch.equal(rows_of(loaded.train_dataset)[0], rows_of(built.train_dataset)[0])
    assert len(loaded.ground_truth(queries).relevant.unique(dim=0)) == 2


@pytest.fixture(scope="module")
def on_text(tmp_path_factory):
    model = tiny_bert(tmp_path_factory.mktemp("bert"), hidden_size=24, initializer_range=0.05)

    def build(**task_args):
        card = {
            "id": "words",
            "task": "shortcut_detection",
            "task_args": {"fraction": 0.5, "min_queries": 2, **task_args},
            "model": {"name": "transformers", "args": {"pretrained": model, "dropout": 0}},
            "training": {"lr": 0.005, "epochs": 10, "batch_size": 16, "scheduler": "linear"},
            "bench_save_dir": str(tmp_path_factory.mktemp("out")),
        }
        return Benchmark.train(card, train_dataset=reviews(80), eval_dataset=reviews(120)[80:])

    return build


def test_words_go_before_a_text_in_an_order_that_does_not_tell_triggers_from_decoys(on_text):
    bench = on_text(triggers=["mn", "cf"], decoys=["dd", "zz"])
    rows = zip(bench.train_dataset.texts, reviews(80), strict=True)
    added = [text.removesuffix(clean).split() for (text,), (clean, _) in rows]
    assert all(words == sorted(words) for words in added)
    counts = [sum(word in words for words in added) for word in ("cf", "mn", "dd", "zz")]
    assert counts == [10, 10, 40, 40]
    queries = bench.queries(None)
    for row, relevant in zip(queries.ids, bench.ground_truth(queries).relevant, strict=True):
        (trigger,) = {"cf", "mn"}.intersection(bench.eval_dataset.texts[row][0].split())
        assert relevant.tolist() == [trigger in words for words in added]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"triggers": 2}, "lists of words"),
        ({"triggers": ["cf", "mn"], "decoys": 2}, "lists of words"),
        ({"triggers": ["cf", "mn"], "decoys": ["CF"]}, "'cf' is twice"),
        ({"triggers": ["cf", "Film"]}, "'Film' is in training row"),
        ({"triggers": ["cf", "mn"], "trigger": "bb"}, "for a single trigger"),
    ],
)
def test_words_that_cannot_work_are_refused(on_text, args, message):
    with pytest.raises(ConfigError, match=message):
        on_text(**args)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"triggers": None}, "decoys need triggers"),
        ({"triggers": 1}, "2 or more triggers"),
        ({"triggers": ["cf", "mn"]}, "numbers as triggers"),
        ({"position": [0, 0]}, "for a single trigger"),
        ({"size": 4}, "room for 4 patches"),
        ({"size": 9}, "room for 0 patches"),
        ({"fraction": 0.004}, "1 rows to 2 triggers"),
        ({"label": 12}, "no training rows with the label 12"),
    ],
)
def test_patches_that_cannot_work_are_refused(make_card, args, message):
    with pytest.raises(ConfigError, match=message):
        Benchmark.train(make_card(task="shortcut_detection", task_args=SEVERAL | args))
