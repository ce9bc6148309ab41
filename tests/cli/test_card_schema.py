import json
from pathlib import Path

import pytest
from jsonschema import Draft202012Validator

from tdahub.config.builtin import builtin_cards
from tdahub.config.documents import read_yaml
from tdahub.scaffold.card_schema import card_schema

SCHEMA = json.loads((Path(__file__).parents[2] / "docs/card.schema.json").read_text())


def test_the_published_schema_is_valid_and_current():
    Draft202012Validator.check_schema(SCHEMA)
    assert card_schema() == SCHEMA, "Run: tdahub schema > docs/card.schema.json"


@pytest.mark.parametrize("name", builtin_cards())
def test_builtin_cards_fit_the_schema(name):
    Draft202012Validator(SCHEMA).validate(json.loads(json.dumps(read_yaml(builtin_cards()[name]))))


@pytest.mark.parametrize(
    "changes",
    [
        {"trainng": {}},
        {"task": "class_detecton"},
        {"task_args": {"fraction": 0.1}},
        {"task": "mislabeling_detection", "task_args": {"fraction": 2}},
        {"task": "mixed_datasets"},
        {"training": {"epochs": 1, "optimizer": "sgd", "optimizer_kwargs": {"betas": [0.9, 0.9]}}},
        {"model": {"name": "transformers", "args": {"pretrained": "a/b", "head": "mlm"}}},
        {"eval_dataset": {"source": "a/b", "transforms": [{"resize": 2000}]}},
    ],
)
def test_the_schema_finds_faults(make_card, changes):
    validator = Draft202012Validator(SCHEMA)
    assert validator.is_valid(make_card(task_args=None))
    assert not validator.is_valid(make_card(**changes))
