import numpy as np
import pytest
import torch
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from tdahub.errors import DataError


def table_text(**columns):
    rows = [columns, *zip(*columns.values(), strict=True)]
    return "".join(",".join(map(str, row)) + "\n" for row in rows)


def test_columns_are_coded_from_training_rows_alone_as_scikit_learn_does(save, tables, capfd):
    train = {"x": [1, 2, 6.5], "same": [7, 7, 7], "c": ["b", "a", "b"], "label": "ynn"}
    held = {"Label": "ny", "C": ["z", "a"], "same": [7, 9], "X": [100, 3]}
    _, found = tables(train=save(table_text(**train)), eval=save(table_text(**held), "held.csv"))
    scaler = StandardScaler().fit(np.c_[train["x"], train["same"]])
    coder = OneHotEncoder(handle_unknown="ignore", sparse_output=False).fit(np.c_[train["c"]])
    expected = np.c_[
        scaler.transform(np.c_[held["X"], held["same"]]), coder.transform(np.c_[held["C"]])
    ]
    np.testing.assert_allclose(found.inputs, expected, rtol=1e-6)
    assert found.labels.tolist() == [0, 1]
    assert "such as 'z', are coded as all zeros: row 2" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("labels", "classes", "numbers"),
    [
        ([3, 1, 2], ["1", "2", "3"], [2, 0, 1]),
        ([1, -1, "+1"], ["-1", "1"], [1, 0, 1]),
        ([10, 9, 2.0], ["2", "9", "10"], [2, 1, 0]),
        (["TRUE", "False", "true"], ["false", "true"], [1, 0, 1]),
        (["dog", "cat ", "dog"], ["cat", "dog"], [1, 0, 1]),
    ],
)
def test_labels_become_class_numbers_in_order(save, tables, labels, classes, numbers):
    (table,) = tables(train=save(table_text(x=[1, 2, 3], label=labels)))
    assert (table.coding.classes, table.labels.tolist()) == (classes, numbers)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([0.5, 1.5] * 15, "not class numbers: '0.5' in row 2"),
        ([0, 1] * 14 + [1, "#REF!"], "not class numbers: '#REF!' in row 31"),
        ([0, 1] * 15 + [15], "Only row 32 .* has the label '15'"),
        (["a"] * 30, "needs two classes"),
        (range(30), "too many for classes"),
    ],
)
def test_labels_that_are_no_classes_are_refused(save, tables, labels, message):
    with pytest.raises(DataError, match=message):
        tables(train=save(table_text(x=np.arange(len(labels)) / 7, label=labels)))


def test_a_label_unseen_in_training_is_reported_with_its_row(save, tables):
    held = save("Title\nx,label\n1,a\n\n2,c\n", "held.csv")
    with pytest.raises(DataError, match=r"'c' in row 5 of .*held.csv is in no training row"):
        tables(train=save("x,label\n1,a\n2,b\n"), eval=held)


def test_categorical_takes_cells_as_written(save, tables):
    source = save(table_text(zip=[10, 2, 10], land=["NA", "DE", "DE"], label="aAa"))
    (table,) = tables(train={"source": source, "categorical": ["zip", "land", "label"]})
    assert table.inputs.tolist() == [[0, 1, 0, 1], [1, 0, 1, 0], [0, 1, 1, 0]]
    assert table.coding.classes == ["A", "a"]


def test_ids_and_copies_of_the_label_are_no_inputs_by_default(save, tables, capfd):
    rng, labels = np.random.default_rng(0), np.arange(60) % 3
    left_out = {
        "PassengerId": rng.integers(9, size=60),
        "line": rng.permutation(60),
        "name": [f"p{k}" for k in range(60)],
        "kind": np.array(["x", "y", "z"])[labels],
        "blank": [""] * 60,
    }
    source = save(
        table_text(**left_out, humid=rng.normal(size=60), extra=labels // 2, label=labels)
    )
    (table,) = tables(train={"source": source, "ignore": ["extra"]})
    assert [column.name for column in table.coding.columns] == ["humid"]
    said = capfd.readouterr().err
    assert all(repr(name) in said for name in left_out)
    with pytest.raises(DataError, match="'name' has 60 values in 60 rows"):
        tables(train={"source": source, "input": "name"})


def test_one_hot_coding_has_limits(save, tables, monkeypatch):
    source = save(table_text(c=[f"v{k}" for k in range(1002)], label=[0, 1] * 501))
    with pytest.raises(DataError, match="limit of 1,000 categories"):
        tables(train={"source": source, "categorical": ["c"]})
    monkeypatch.setattr("tdahub.data.rows.MAX_WIDTH", 9)
    with pytest.raises(DataError, match="10 columns, over the limit of 9"):
        tables(train={"source": source, "categorical": ["c"], "limit": 10})


def test_a_held_out_part_has_each_class_and_no_copy_of_a_training_row(save, tables):
    values = np.r_[np.arange(100), np.arange(40)] / 3  # forty rows come twice
    labels = np.where(values == 0, "rare", np.where(values < 30, "common", "few"))
    spec = {"source": save(table_text(id=range(140), x=values, label=labels)), "standardize": False}
    train, held = tables(train=spec | {"part": {"stop": 0.8}}, eval=spec | {"part": {"start": 0.8}})
    assert sorted([*train.places, *held.places]) == list(range(140))
    assert not torch.isin(held.inputs, train.inputs).any()
    assert train.coding.classes == ["common", "few", "rare"]
    assert held.labels.bincount().tolist() in ([25, 2], [24, 2])  # a fifth of 128 and of 10


def test_classes_of_three_rows_give_a_held_out_part_of_the_size_asked(save, tables):
    spec = {"source": save(table_text(x=np.arange(3000) / 7, label=np.arange(3000) % 1000))}
    train, held = tables(train=spec | {"part": {"stop": 0.8}}, eval=spec | {"part": {"start": 0.8}})
    assert sorted([*train.places, *held.places]) == list(range(3000))
    assert (len(held), int(train.labels.bincount().min())) == (600, 2)


GAPS = {"x": [1, "", 2, 9, 50], "c": ["a", "b", "?", "a", "b"], "label": [*"ynny", "NA"]}


@pytest.mark.parametrize("separator", ",;")
def test_missing_values_are_filled_from_training_rows_as_scikit_learn_does(save, tables, separator):
    train = {"source": save(table_text(**GAPS).replace(",", separator)), "missing": "fill"}
    first, held = tables(train=train, eval=save("x,c,label\nNaN,,y\n70,b,n\n", "held.csv"))
    coder = make_pipeline(SimpleImputer(strategy="median"), StandardScaler())
    expected = coder.fit([[1], [np.nan], [2], [9]]).transform([[np.nan], [70]])
    np.testing.assert_allclose(held.inputs, np.c_[expected, [[1, 0, 0], [0, 0, 1]]], rtol=1e-6)
    assert first.labels.tolist() == [1, 0, 0, 1]


def test_rows_with_missing_values_are_dropped_on_request(save, tables, capfd):
    source = save(table_text(**GAPS) + "4,b,n\n")
    (table,) = tables(train={"source": source, "missing": "drop"})
    (whole,) = tables(train=save("x,c,label\n1,a,y\n9,a,y\n4,b,n\n", "whole.csv"))
    assert table.content_hash() == whole.content_hash()
    assert "left out: 3, in row 3, row 4, row 6" in capfd.readouterr().err


def test_only_the_training_data_can_decide_to_fill(save, tables):
    held = {"source": save(table_text(**GAPS), "held.csv"), "missing": "fill"}
    with pytest.raises(DataError, match="give the training data `missing: fill`"):
        tables(train=save("x,c,label\n1,a,y\n2,b,n\n"), eval=held)


def test_parts_cut_by_different_columns_may_not_share_rows(save, tables):
    source = save(table_text(x=np.arange(60) / 3, z=np.arange(60) % 19, label=[0, 1] * 30))
    with pytest.raises(DataError, match="share rows"):
        tables(
            train={"source": source, "input": "x", "part": {"stop": 0.5}},
            eval={"source": source, "input": "z", "part": {"start": 0.5}},
        )


def test_copies_between_two_files_are_counted(save, tables, capfd):
    tables(train=save("x,label\n1,a\n2,b\n"), eval=save("x,label\n2,b\n3,a\n", "held.csv"))
    assert "in the training data too: 1." in capfd.readouterr().err


def test_foreign_rows_are_coded_alike_and_need_no_known_label(save, tables):
    _, foreign = tables(train=save("x,label\n1,a\n3,b\n"), foreign=save("x,label\n5,q\n", "f.csv"))
    assert foreign.inputs.tolist() == [[3]]


def test_hub_strings_are_coded_and_its_numbers_only_on_request(publish, tables):
    publish(x=[1.0, 3.0], c=["u", "v"], label=["no", "yes"])
    publish("test", c=["v"], x=[5.0], label=["yes"])
    held = {"source": "org/name", "split": "test"}
    for options, expected in (({}, [5, 0, 1]), ({"standardize": True}, [3, 0, 1])):
        _, found = tables(train={"source": "org/name", **options}, eval=held)
        assert (found.inputs.tolist(), found.labels.tolist()) == ([expected], [1])


def test_hub_labels_of_minus_one_are_a_class_only_on_request(publish, tables):
    publish(x=[1.0, 3.0], label=[1, -1])
    with pytest.raises(DataError, match="unlabelled in row 1 .* `categorical`"):
        tables(train="org/name")
    (table,) = tables(train={"source": "org/name", "categorical": ["label"]})
    assert table.labels.tolist() == [1, 0]


def test_text_is_one_column_or_a_pair_and_never_the_labels_name(publish, tables):
    first, second = [f"one two {k}" for k in range(6)], [f"and so {k}" for k in range(6)]
    publish(a=first, b=second, label=[0, 1] * 3, label_text=["not at all", "very much so"] * 3)
    (pair,) = tables("text", train="org/name")
    (one,) = tables("text", train={"source": "org/name", "input": "b"})
    assert (pair.texts.T.tolist(), one.texts.T.tolist()) == ([first, second], [second])
    assert pair.labels.tolist() == [0, 1] * 3


def test_short_rows_of_plain_text_are_dropped_before_offset_and_limit(publish, tables):
    publish(text=["", " = Title = \n", None, " a b c d \n", " ", "e f g h"])
    for options, expected in (({"limit": 1}, "a b c d"), ({"min_words": 4}, "e f g h")):
        (table,) = tables("generation", train={"source": "org/name", "offset": 1, **options})
        assert table.texts.tolist() == [["", expected]]


@pytest.mark.parametrize("columns", [{"input": ["q", "a"]}, {"input": "q", "label": "a"}])
def test_a_prompt_may_be_empty_and_a_completion_not(publish, tables, columns):
    publish(q=["Two and two?", "", "And?"], a=["4", "Hello", " "])
    (table,) = tables("generation", train={"source": "org/name", "limit": 2, **columns})
    assert table.texts.tolist() == [["Two and two?", "4"], ["", "Hello"]]
    with pytest.raises(DataError, match="no value for 'a' in row 2"):
        tables("generation", train={"source": "org/name", **columns})


def test_a_local_file_of_prompts_is_cut_without_shared_rows(save, tables):
    rows = table_text(prompt=[f"Say {k % 20}" for k in range(30)], completion=["ok"] * 30)
    parts = [{"source": save(rows), "part": part} for part in ({"stop": 0.8}, {"start": 0.8})]
    train, held = tables("generation", train=parts[0], eval=parts[1])
    assert (len(train) + len(held), set(held.texts[:, 1])) == (30, {"ok"})
    assert not set(train.texts[:, 0]) & set(held.texts[:, 0])


def test_held_out_prompts_inherit_the_completion_column(publish, tables):
    publish(question=["who"], reply=["me"])
    publish("test", question=["where"], reply=["here"])
    train = {"source": "org/name", "input": "question", "label": "reply"}
    held = {"source": "org/name", "split": "test", "input": "question"}
    assert tables("generation", train=train, eval=held)[1].texts.tolist() == [["where", "here"]]


def test_a_line_break_before_a_completion_is_kept_and_stray_spaces_are_not(publish, tables):
    publish(prompt=["def f(x):\r\n", " it is  "], completion=["    return x\n", " so "])
    (table,) = tables("generation", train={"source": "org/name"})
    assert table.texts.tolist() == [["def f(x):\n", "    return x"], ["it is", "so"]]
