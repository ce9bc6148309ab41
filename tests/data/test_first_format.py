"""Data that was stored in format 1 is the data that it was, and is known for today's rows."""

import json
from pathlib import Path

import pandas as pd
import pytest
import torch

from tdahub import Benchmark
from tdahub.config.dataset import DatasetSpec
from tdahub.data.coding import Coding
from tdahub.data.given import Reader
from tdahub.data.given_table import table_of, text_table_of
from tdahub.data.sources import read_source
from tdahub.data.stored import read_table, was_built_on
from tdahub.store.bundle import open_bundle
from tdahub.store.tensors import hash_tensors
from tests.fixtures.given import GIVEN
from tests.tiny_models import INSTRUCTIONS, chats

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.mark.parametrize("version", ["v3_given", "v4_given"])
@pytest.mark.parametrize("name", GIVEN)
def test_named_inputs_are_known_in_either_format(version, name):
    (model, rows), path = GIVEN[name], FIXTURES / version / "bundles" / name
    for given, is_same in ((rows, True), (rows[::-1], False)):
        table = table_of(given, "rows", Reader(model()))
        assert was_built_on(open_bundle(path), "train", table) == is_same
    found = Benchmark.load_pretrained(path, model=model).train_dataset
    for (inputs, _), (expected, _) in zip(found, rows, strict=True):
        torch.testing.assert_close({key: inputs[key] for key in expected}, expected)


def test_packed_inputs_keep_the_hash_that_their_attributions_are_cached_under():
    table = read_table(FIXTURES / "v3_given/bundles/fields/data/train.parquet")
    expected = hash_tensors({"inputs": table.inputs, "labels": table.labels})
    assert table.examples().content_hash() == expected


def test_conversations_are_known_unless_they_are_now_read_otherwise():
    plain = [{"messages": messages} for messages in chats(36)[:24]]
    for folder, rows, is_same in (
        ("v3_adapters/bundles/chat", plain, True),
        ("v3_tools/bundles/tools", INSTRUCTIONS["openai"][:12], False),
    ):
        table = text_table_of(rows, "rows", "generation", "any", templated=True)
        assert was_built_on(open_bundle(FIXTURES / folder), "train", table) == is_same


def test_conversations_on_the_hub_are_fetched_again_as_they_were_stored(publish):
    publish(**pd.DataFrame(INSTRUCTIONS["openai"]).to_dict("list"))
    entry = json.loads((FIXTURES / "v3_tools/bundles/tools/data.json").read_text())["train"]
    spec, trained = (
        DatasetSpec(source="org/name", limit=12),
        Coding(format_version=1, **entry["coding"]),
    )
    assert (
        read_source(spec, kind="generation", trained=trained)[0].content_hash() == entry["sha256"]
    )
