"""The usual forms of instruction data give the same rows from files, Python and the Hub."""

import json

import pandas as pd
import pytest
from datasets import Dataset

from tdahub.config.dataset import DatasetSpec
from tdahub.data.containers import indexed
from tdahub.data.given_table import text_table_of
from tdahub.data.sources import read_source
from tdahub.data.text.chat import Conversation
from tdahub.errors import DataError
from tdahub.hub.repo import Repo
from tests.hub.faults import hub  # noqa: F401
from tests.tiny_models import INSTRUCTIONS

each_form = pytest.mark.parametrize("form", INSTRUCTIONS)


def read(source, templated=True, **keys):
    spec = DatasetSpec(source=str(source), **keys)
    return read_source(spec, kind="generation", templated=templated)[0].texts.tolist()


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


@pytest.mark.parametrize("form", ["alpaca", "dolly"])
def test_an_instruction_and_its_context_are_one_prompt(save, form):
    source = save(lines(INSTRUCTIONS[form]), "rows.jsonl")
    prompts = ["rate film 0\n\nthe plot is dull", "rate film 1"]
    assert read(source, templated=False)[:2] == [[prompts[0], "bad 0"], [prompts[1], "bad 1"]]
    turns = [Conversation.parse(text).messages for (text,) in read(source)[:2]]
    assert [[turn["content"] for turn in row] for row in turns] == read(source, chat=False)[:2]


@each_form
def test_files_and_python_objects_give_the_same_rows(save, tmp_path, form):
    records, frame = INSTRUCTIONS[form], pd.DataFrame(INSTRUCTIONS[form])
    expected = read(save(lines(records), "rows.jsonl"))
    frame.to_csv(tmp_path / "rows.csv", index=False)
    frame.to_parquet(tmp_path / "rows.parquet")
    for source in (save(json.dumps(records), "rows.json"), tmp_path / "rows.csv"):
        assert read(source) == expected
    for data in (records, frame, pd.read_csv(tmp_path / "rows.csv")):
        table = text_table_of(indexed(data, "rows"), "rows", "generation", "any", templated=True)
        assert table.texts.tolist() == expected
    # Arrow gives the keys of all records one order.
    typed = text_table_of(Dataset.from_list(records), "rows", "generation", "any", templated=True)
    for texts in (typed.texts, read(tmp_path / "rows.parquet")):
        assert [json.loads(x) for (x,) in texts] == [json.loads(x) for (x,) in expected]


def test_the_hub_gives_records_as_they_were_written(hub, save, monkeypatch):  # noqa: F811
    monkeypatch.delenv("TDAHUB_DATA_MIRROR", raising=False)
    arguments = [{"day": "2024-01-02", "kg": 1}, {"kg": 0.12345678901234, "day": "2024-03-04"}]
    calls = [[{"function": {"name": "weigh", "arguments": each}}] for each in arguments]
    text = lines({"messages": [{"role": "assistant", "tool_calls": each}]} for each in calls)
    (repo := Repo("alice/chats", "alice")).prepare()
    repo.commit({"train.jsonl": text.encode()}, "Add rows", parent=repo.resolve())
    found = read(repo.id)
    assert found == read(save(text, "rows.jsonl"))
    assert all(json.dumps(each) in row for each, (row,) in zip(arguments, found, strict=True))


LONG = "the old mill stood by the river for a hundred years"
CHAT = [{"role": "user", "content": LONG}, {"role": "assistant", "content": "so"}]


@pytest.mark.parametrize(
    ("record", "keys", "message"),
    [
        ({"question": "why", "answer": "so", "context": "a"}, {}, "not the text in 'context'"),
        ({"instruction": "a", "output": "b", "history": [["c", "d"]]}, {}, "text in 'history'"),
        ({"messages": CHAT, "notes": f"not {LONG}"}, {}, "not the text in 'notes'"),
        ({"prompt": LONG, "completion": "good", "aspect": "food"}, {}, "text in 'aspect'"),
        ({"prompt": "Translate", "completion": "so", "language": "German"}, {}, "in 'language'"),
        ({"prompt": "Extend", "completion": f"{LONG} so", "start": LONG}, {}, "text in 'start'"),
        ({"prompt": "a", "chosen": CHAT, "rejected": CHAT}, {}, "Which of"),
        ({"problem": LONG, "solution": LONG}, {}, "`input`, and the answer with `label`"),
        ({"a": "x", "b": "y", "reply": LONG}, {"input": ["a", "b"]}, "not the text in 'reply'"),
        ({"a": "x", "b": "y", "c": "z"}, {"input": ["a", "b", "c"]}, "is the answer"),
        ({"text": LONG}, {"chat": True}, "needs a prompt and an answer"),
    ],
)
def test_text_without_a_certain_role_stops_the_reading(save, record, keys, message):
    with pytest.raises(DataError, match=message):
        read(save(lines([record]), "rows.jsonl"), **keys)


@pytest.mark.parametrize(
    ("record", "keys"),
    [
        ({"messages": CHAT, "prompt": LONG, "prompt_id": "a1", "source": "web"}, {}),
        ({"instruction": LONG, "input": "", "output": "so", "text": f"Do: {LONG}. A: so"}, {}),
        ({"messages": CHAT, "notes": f"not {LONG}"}, {"ignore": ["notes"]}),
        ({"q": LONG, "a": "so", "notes": LONG}, {"input": "q", "label": "a", "chat": True}),
    ],
)
def test_copies_and_columns_that_the_card_leaves_out_do_not(save, record, keys):
    ((text,),) = read(save(lines([record]), "rows.jsonl"), **keys)
    assert Conversation.parse(text).messages == CHAT


def test_held_out_rows_may_not_have_text_that_the_training_rows_lack(save, tables):
    train = save(lines([{"prompt": "a", "completion": "b"}]), "train.jsonl")
    held = save(lines([{"prompt": "a", "completion": "b", "context": "c"}]), "held.jsonl")
    with pytest.raises(DataError, match="held.jsonl, and not the text in 'context'"):
        tables("generation", train=train, eval=held)


def test_a_classifier_does_not_drop_a_second_text_by_itself(save, tables):
    source = save(f"title,text,label\n{LONG},b,0\n{LONG} too,d,1\n")
    with pytest.raises(DataError, match="not the text in 'title'"):
        tables("text", train=source)


@pytest.mark.parametrize(("kind", "label"), [("text", "label"), ("generation", "completion")])
def test_text_that_mirrors_the_label_is_asked_about(save, tables, kind, label):
    rows = [f"{LONG} {k},{'yn'[k % 2]},{('food', 'staff')[k % 2]}\n" for k in range(10)]
    with pytest.raises(DataError, match="not the text in 'aspect'"):
        tables(kind, train=save("".join([f"prompt,{label},aspect\n", *rows])))
