"""Each way to hold the same rows gives what a `TensorDataset` of them does."""

import itertools

import numpy as np
import pandas as pd
import pytest
import torch
from datasets import Dataset, DatasetDict
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from tdahub import Benchmark, explainers
from tdahub.data import containers
from tdahub.data.given import Reader
from tdahub.data.given_table import table_of
from tdahub.data.stored import read_table, write_table
from tdahub.errors import DataError, ExplainerError
from tdahub.explainers import GradDot
from tests.fixtures.given import GIVEN

X = torch.randn(30, 4, generator=torch.Generator().manual_seed(0))
Y = (X[:, 0] > 0).long()
PLAIN = TensorDataset(X, Y)
FRAME = pd.DataFrame(X.double().numpy(), columns=list("abcd"), index=range(29, -1, -1))
LABELS = pd.Series(Y.numpy(), FRAME.index)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 2))

    def forward(self, features):
        return self.body(features)


class OfTwo(Net):
    def forward(self, left, right):
        return {"logits": self.body(torch.cat([left, right], 1))}


class OfTuple(Net):
    def forward(self, parts):
        return self.body(torch.cat(parts, 1))


class OfDict(Net):
    def forward(self, batch):
        return self.body(batch["values"])


class Stream(IterableDataset):
    def __iter__(self):
        return zip(X, Y, strict=True)


def table(**columns):
    return Dataset.from_dict({"idx": range(30), "note": ["a"] * 30, "label": Y.tolist(), **columns})


def doubled(items):
    return torch.stack([2 * x for x, _ in items]), torch.stack([y for _, y in items])


CLASHING = FRAME.set_axis(["features", "y", "c", "d"], axis=1)
HALVES = X[:, :1], X[:, 1:]
# The model, what makes the data, and the first three rows as queries.
FORMS = {
    "arrays": (Net, lambda: (X.double().numpy(), Y.numpy()), X[:3].numpy()),
    "lists": (Net, lambda: (X.tolist(), Y.tolist()), X[:3].tolist()),
    "tuples": (Net, lambda: (tuple(X.tolist()), tuple(Y.tolist())), X[:3]),
    "pairs of lists": (Net, lambda: list(zip(X.tolist(), Y.tolist(), strict=True)), X[:3]),
    "a frame and a series": (Net, lambda: (FRAME, LABELS), FRAME[list("dcba")][:3]),
    "a frame": (Net, lambda: FRAME.assign(id=range(30), Label=LABELS), FRAME.assign(label=0)[:3]),
    "a dict of columns": (Net, lambda: {"x": X.numpy(), "y": Y.numpy()}, {"x": X[:3]}),
    "a named column": (Net, lambda: table(features=X.tolist(), more=X.tolist()), X[:3]),
    "the only array": (Net, lambda: table(pixels=X.tolist()), {"pixels": X[:3].tolist()}),
    "scalar columns": (Net, lambda: table(**FRAME.to_dict("list")), FRAME[:3]),
    "columns named like the argument and a label": (
        Net,
        lambda: CLASHING.assign(label=LABELS),
        CLASHING.assign(label=LABELS)[:3],
    ),
    "a shuffling loader": (Net, lambda: DataLoader(PLAIN, 4, shuffle=True), X[:3]),
    "a loader that collates": (
        Net,
        lambda: DataLoader(TensorDataset(X / 2, Y), 4, collate_fn=doubled),
        X[:3],
    ),
    "a stream": (Net, Stream, X[:3]),
    "a generator": (Net, lambda: zip(X, Y, strict=True), X[:3]),
    "three fields": (OfTwo, lambda: TensorDataset(*HALVES, Y), (X[:3, :1], X[:3, 1:])),
    "two columns": (
        OfTwo,
        lambda: table(right=HALVES[1].tolist(), left=HALVES[0].tolist()),
        {"left": X[:3, :1], "right": X[:3, 1:]},
    ),
    "a tuple": (OfTuple, lambda: (HALVES, Y), (X[:3, :1], X[:3, 1:])),
    "a dict": (OfDict, lambda: table(values=X.tolist()), {"values": X[:3]}),
}


@pytest.mark.parametrize("form", FORMS)
def test_an_explainer_reads_each_form_and_its_queries(form):
    kind, data, queries = FORMS[form]
    plain, model = Net(), kind()
    model.load_state_dict(plain.state_dict())
    expected = GradDot(plain, PLAIN).explain(X[:3], Y[:3])
    torch.testing.assert_close(GradDot(model, data()).explain(queries, LABELS[:3]), expected)


@pytest.mark.parametrize(
    "name",
    [
        *("DataInf", "EKFAC", "GradCos", "Influence", "InputSimilarity", "KernelTRAK", "Random"),
        *("RepresenterPoints", "SameLabel", "Similarity", "TracIn"),
    ],
)
def test_every_explainer_reads_frames(name):
    make, model = getattr(explainers, name), Net()
    found, expected = make(model, (FRAME, LABELS)), make(model, PLAIN)
    torch.testing.assert_close(found.explain(FRAME[:3], LABELS[:3]), expected.explain(X[:3], Y[:3]))
    torch.testing.assert_close(found.self_influence(), expected.self_influence())


@pytest.fixture
def build(tmp_path, monkeypatch):
    monkeypatch.setenv("TDAHUB_HOME", str(tmp_path / "home"))
    numbers = itertools.count()

    def built(model, data, task="class_detection", **task_args):
        card = {"id": f"b{next(numbers)}", "task": task, "task_args": task_args}
        card |= {"bench_save_dir": tmp_path, "training": {"epochs": 2, "lr": 0.1}}
        rows = {"train_dataset": data(), "eval_dataset": data()}
        return Benchmark.train(card, model=model, workers=1, **rows)

    return built


@pytest.mark.parametrize("form", FORMS)
def test_a_build_trains_the_same_model_on_each_form(build, form):
    found, expected = build(*FORMS[form][:2]), build(Net, lambda: PLAIN)
    torch.testing.assert_close(found.model.state_dict(), expected.model.state_dict())


@pytest.mark.parametrize("run", ["fresh", "fixed"])
def test_several_inputs_retrain_and_load_as_one_does(build, run):
    lds = {"task": "linear_datamodeling", "subsets": 4, "run": run}
    found = Benchmark.load_pretrained(build(*FORMS["three fields"][:2], **lds).path, model=OfTwo)
    expected = build(Net, lambda: PLAIN, **lds).evaluate(GradDot)["score"]
    assert found.evaluate(GradDot)["score"] == pytest.approx(expected)


def test_a_model_that_takes_a_mask_is_built_on_rows_of_any_length(build):
    model, rows = GIVEN["tokens"]
    found = build(model, lambda: rows).train_dataset
    assert [x["input_ids"].tolist() for x, _ in found] == [x["input_ids"].tolist() for x, _ in rows]


def test_named_inputs_keep_their_types_and_a_task_can_copy_their_rows(tmp_path):
    big = 2**60 + 1  # which float64 cannot hold
    rows = [({"id": torch.tensor(big + k), "on": torch.tensor([k > 0])}, k) for k in range(3)]
    write_table(tmp_path / "rows.parquet", table_of(rows, "rows", Reader(None)))
    stored = read_table(tmp_path / "rows.parquet")
    stored.inputs[torch.tensor([0])] = stored.inputs[torch.tensor([2])]
    expected = {"id": big + torch.tensor([2, 1, 2]), "on": torch.ones(3, 1, dtype=torch.bool)}
    torch.testing.assert_close(stored.examples().take(torch.arange(3))[0], expected)


def test_a_build_scales_pil_images_as_it_does_image_files(build):
    images = [(Image.new("L", (2, 2), 8 * row), row % 2) for row in range(30)]
    bench = build(lambda: nn.Sequential(nn.Flatten(), Net()), lambda: images)
    torch.testing.assert_close(bench.train_dataset[5][0], torch.full((1, 2, 2), 40 / 255))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (TensorDataset(X, Y, Y), r"3 fields.*pair \(input, label\)"),
        (X, r"\(X, y\)"),
        ((X, Y[:5]), "30 inputs and 5 labels"),
        (FRAME, "no column of labels.*Rename"),
        (FRAME.assign(label="cat"), "Replace each class name"),
        ((FRAME.assign(d="red"), LABELS), "'d' of train_dataset is no number"),
        (table(a=X.tolist(), b=X.tolist()), r"Which of \['a', 'b'\]"),
        (FRAME.assign(weight=1.0, label=LABELS), r"cannot read .* \[5\].*only the columns"),
        (DatasetDict(train=table(), test=table()), "has the splits"),
        (DataLoader(PLAIN, sampler=torch.utils.data.SubsetRandomSampler([1, 2])), "Subset"),
        ([(Image.new("L", (2, 2)), 0)], "PIL images.*ToTensor"),
        ([("some text", 0)], "Tokenise"),
        ([(np.ones(4), 0), (np.ones(3), 1)], "pad them"),
        (itertools.repeat((X[0], 0)), "may have no end"),
        ("train.csv", "is a path"),
    ],
)
def test_data_that_cannot_work_is_refused_with_its_remedy(data, message, monkeypatch):
    monkeypatch.setattr(containers, "MAX_STREAM_ROWS", 100)
    with pytest.raises((DataError, ExplainerError), match=message):
        GradDot(Net(), data)
