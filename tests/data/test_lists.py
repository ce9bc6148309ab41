import json

import pandas as pd
import pytest

from tdahub.config.dataset import DatasetSpec
from tdahub.data.sources import read_source
from tdahub.errors import DataError
from tests.tiny_models import chats

WRITERS = {
    "jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "parquet": lambda frame, path: frame.to_parquet(path),
    "csv": lambda frame, path: frame.to_csv(path, index=False),
}
each_format = pytest.mark.parametrize("suffix", WRITERS)


@pytest.fixture
def read(tmp_path):
    def read(columns, kind, suffix="jsonl", labels="any", trained=None, **spec):
        WRITERS[suffix](pd.DataFrame(columns), path := tmp_path / f"rows.{suffix}")
        spec = DatasetSpec(source=str(path), **spec)
        return read_source(spec, kind=kind, labels=labels, trained=trained)[0]

    return read


@each_format
def test_conversations_are_read_from_any_format(read, suffix):
    table = read({"id": [1, 2, 3], "messages": chats(3)}, "generation", suffix)
    assert [json.loads(text)["messages"] for (text,) in table.texts] == chats(3)


def test_a_prompt_and_a_completion_of_messages_are_one_conversation(read):
    columns = {"prompt": [x[:1] for x in chats(3)], "completion": [x[1:] for x in chats(3)]}
    for spec in ({}, {"input": "prompt", "label": "completion"}):
        table = read(columns, "generation", **spec)
        assert [json.loads(text)["messages"] for (text,) in table.texts] == chats(3)


@each_format
@pytest.mark.parametrize(
    ("columns", "label"),
    [
        ({"y": [["b", "a"], [], ["c"]]}, "y"),
        ({"y": [[1, 0], [], [2]]}, "y"),
        ({"y": ["b; a", "", "c"]}, "y"),
        ({"y": [[1, 1, 0], [0, 0, 0], [0, 0, 1]]}, "y"),
        ({"a": [1, 0, 0], "b": [True, False, False], "c": [0, 0, 1]}, ["a", "b", "c"]),
    ],
)
def test_sets_of_classes_become_flags(read, suffix, columns, label):
    table = read({"x": [0.5, 2, 3], **columns}, "tensors", suffix, "sets", label=label, input="x")
    assert table.labels.is_floating_point()
    assert table.labels.tolist() == [[1, 1, 0], [0, 0, 0], [0, 0, 1]]


@pytest.mark.parametrize("answers", [[2, 0], [3, 1], ["C", "A"], ["c", "a"]])
def test_choices_are_counted_from_zero_one_or_a(read, answers):
    columns = {"q": ["p", "q"], "x": ["r", "s"], "y": ["t", "u"], "z": ["v", "w"], "label": answers}
    table = read(columns, "choices", input=["q", "x", "y", "z"])
    assert (table.texts[1].tolist(), table.labels.tolist()) == (["q", "s", "u", "w"], [2, 0])


@each_format
def test_tags_are_numbered_as_in_the_training_rows(read, suffix):
    train = read(
        {"tokens": [["New York", "is"], ["x"]], "tags": [["L", "O"], ["B"]]}, "words", suffix
    )
    assert train.labels.tolist() == [[1, 2], [0, -100]]
    held = read({"tokens": [["a"]], "tags": [["O"]]}, "words", suffix, trained=train.coding)
    assert held.labels.tolist() == [[2]]
    with pytest.raises(DataError, match="'P' in .* is in no training row"):
        read({"tokens": [["a"]], "tags": [["P"]]}, "words", suffix, trained=train.coding)


@pytest.mark.parametrize(
    ("columns", "kind", "message"),
    [
        ({"tokens": [["a", "b"]], "tags": [["O"]]}, "words", "2 words and 1 tags in row 1"),
        (
            {"question": ["q"], "choices": [["a", "b", "c"]], "label": [1]},
            "choices",
            "from 0, from 1",
        ),
        (
            {"question": ["p", "q"], "choices": [["a", "b"], ["a"]], "label": [0, 0]},
            "choices",
            "1 choices in row 2",
        ),
        ({"messages": [*chats(1), "hello"]}, "generation", "messages in row 2 .* must be like"),
    ],
)
def test_lists_that_do_not_fit_are_refused_with_their_row(read, columns, kind, message):
    with pytest.raises(DataError, match=message):
        read(columns, kind)


@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
def test_listed_classes_are_spelt_as_single_ones_are(read, suffix):
    columns = {"x": [0.5, 2, 3], "y": [["café"], ["cafe\u0301", "a"], ["\uff41"]]}
    table = read(columns, "tensors", suffix, "sets", label="y", input="x")
    assert (table.coding.classes, table.labels.tolist()) == (
        ["a", "café"],
        [[0, 1], [1, 1], [1, 0]],
    )
    words = {"tokens": [["a", "b"], ["c"]], "tags": [["O", "B"], ["o"]]}
    with pytest.raises(DataError, match="has both 'O', in row .* and 'o'"):
        read(words, "words", suffix)
    assert read(words, "words", suffix, categorical=["tags"]).coding.classes == ["B", "O", "o"]


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["a; b", "A", "b"], "has both 'a', in row 1, and 'A', in row 2"),
        (["a; b", "NA", "b"], "no value for 'y' in row 2"),
        ([[1, 0, 0], None, [0, 1, 1]], "another number of them in row 2"),
    ],
)
def test_a_slip_among_sets_of_classes_does_not_become_a_class(read, cells, message):
    with pytest.raises(DataError, match=message):
        read({"x": [0.5, 2, 3], "y": cells}, "tensors", labels="sets", label="y", input="x")
