from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.datasets import load_diabetes
from sklearn.preprocessing import StandardScaler

from tdahub.data.examples import Examples
from tdahub.data.given import Reader
from tdahub.data.given_table import table_of, text_table_of
from tdahub.data.stored import read_table, write_table
from tdahub.data.table import Table
from tdahub.data.text.examples import TextExamples
from tdahub.data.text.padding import collate, trimmed
from tdahub.errors import DataError

ROWS = "x,a,b,kind\n1,10,0.5,u\n2,20,1.5,v\n3,60,2.5,u\n"


def test_targets_are_standardised_on_the_training_rows(save, tables):
    train = {"source": save(ROWS), "label": ["a", "b"]}
    first, held = tables(labels="numbers", train=train, eval=save("kind,B,A,x\nu,9,7,1\n", "e.csv"))
    scaler = StandardScaler().fit([[10, 0.5], [20, 1.5], [60, 2.5]])
    np.testing.assert_allclose(held.labels, scaler.transform([[7, 9]]), rtol=1e-6)
    assert (first.row_shape, first.labels.dtype) == ([3], torch.float32)
    assert [target.mean for target in first.coding.targets] == [30, 1.5]


@pytest.mark.parametrize(
    ("label", "expected"),
    [("kind", [0, 1, 0]), ("a", [10, 20, 60]), ("b", [0.5, 1.5, 2.5])],
)
def test_any_labels_are_what_the_file_holds(save, tables, label, expected):
    spec = {"source": save(ROWS), "label": label, "input": "x"}
    for table in tables(labels="any", train=spec, eval=spec["source"]):
        torch.testing.assert_close(table.labels, torch.tensor(expected))


def test_a_part_of_measurements_is_that_share_of_all_rows(save, tables):
    source = save("x,label\n" + "".join(f"{k / 3},{k / 7}\n" for k in range(50)))
    parts = [{"source": source, "part": part} for part in ({"stop": 0.8}, {"start": 0.8})]
    train, held = tables(labels="numbers", train=parts[0], eval=parts[1])
    assert (len(train), sorted([*train.places, *held.places])) == (40, list(range(50)))
    torch.testing.assert_close(held.labels, held.inputs[:, 0])


@pytest.mark.parametrize(
    ("labels", "label", "message"),
    [
        ("numbers", "kind", "'u' for 'kind' in row 2 is not a number"),
        ("classes", ["a", "b"], "objective: regression"),
        ("classes", "b", "objective: regression"),
    ],
)
def test_labels_that_do_not_fit_the_objective_are_refused(save, tables, labels, label, message):
    with pytest.raises(DataError, match=message):
        tables(labels=labels, train={"source": save(ROWS), "label": label})


@pytest.mark.parametrize("foot", ["Total,9,1", "mean:,4.5,9", ",45,90"])
def test_a_row_of_totals_is_refused_unless_it_is_moved_up(save, tables, foot):
    body = "".join(f"a{k},{k},{2 * k}\n" for k in range(10))
    with pytest.raises(DataError, match="ends with a row of totals, row 12"):
        tables(labels="numbers", train=save(f"id,x,label\n{body}{foot}"))
    assert len(tables(labels="numbers", train=save(f"id,x,label\n{foot}\n{body}"))[0]) == 11


def test_diabetes_is_scikit_learns_data_scaled_by_its_training_rows(tables):
    held = {"source": "builtin:diabetes", "split": "test"}
    parts = tables(labels="numbers", train="builtin:diabetes", eval=held)
    train, test = (np.c_[part.inputs, part.labels] for part in parts)
    np.testing.assert_allclose([train.mean(0), train.std(0) - 1], 0, atol=1e-5)
    expected = np.corrcoef(np.column_stack(load_diabetes(return_X_y=True)).T)
    np.testing.assert_allclose(np.corrcoef(np.r_[train, test].T), expected, atol=1e-5)
    assert (len(train), len(test)) == (342, 100)
    with pytest.raises(DataError, match="objective: regression"):
        tables(train="builtin:diabetes")


@pytest.mark.parametrize(
    ("labels", "given", "expected"),
    [
        ("classes", [torch.tensor([1.0]), True], torch.tensor([1, 1])),
        ("numbers", [1, 2], torch.tensor([1.0, 2.0])),
        ("numbers", np.eye(2), torch.eye(2)),
        ("any", [1, 2.5], torch.tensor([1, 2.5])),
        ("any", torch.ones(2, 3, 4, dtype=torch.uint8), torch.ones(2, 3, 4, dtype=torch.int64)),
    ],
)
@pytest.mark.parametrize("kind", ["tensors", "text"])
def test_a_torch_data_sets_labels_survive_parquet(tmp_path, kind, labels, given, expected):
    inputs = torch.eye(2) if kind == "tensors" else ["one", "two"]
    rows = list(zip(inputs, given, strict=True))
    if kind == "text":
        table = text_table_of(rows, "rows", kind, labels, templated=False)
    else:
        table = table_of(rows, "rows", Reader(None), labels=labels)
    write_table(tmp_path / "rows.parquet", table)
    stored = read_table(tmp_path / "rows.parquet")
    torch.testing.assert_close(stored.labels, expected)
    assert stored.content_hash() == table.content_hash()


@pytest.mark.parametrize(
    ("given", "message"),
    [([1, float("nan")], "finite"), (["a", "b"], "finite numbers"), ([[1], [1, 2]], "one shape")],
)
def test_unfit_labels_of_a_torch_data_set_are_refused(given, message):
    with pytest.raises(DataError, match=message):
        table_of(list(zip(torch.eye(2), given, strict=True)), "rows", Reader(None), labels="any")


def test_stored_targets_still_open():
    table = read_table(Path(__file__).parents[1] / "fixtures/targets.parquet")
    assert table.content_hash() == Table(torch.eye(2), torch.eye(2) / 4).content_hash()


def test_batches_keep_their_targets():
    targets, lengths = torch.tensor([[0.5, 1.5], [2.5, 3.5]]), torch.tensor([1, 2])
    texts = TextExamples({"input_ids": torch.arange(3)}, lengths, targets, lengths < 0, None, 0)
    for examples in (texts, Examples(torch.eye(2), targets), Examples(torch.eye(2), targets[0])):
        torch.testing.assert_close(collate(list(examples))[1], examples.labels)
    torch.testing.assert_close(trimmed(*collate(list(texts)))[1], targets)
