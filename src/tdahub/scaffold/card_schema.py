"""The JSON Schema of cards, made from the classes that validate them."""

from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema, models_json_schema

from tdahub.benchmarks.core.registry import TASK_CLASSES
from tdahub.config.card import TRANSFORMERS, Card
from tdahub.config.training import CHOICES
from tdahub.models.transformer_args import TransformerArgs

Schema = dict[str, Any]


class _WithoutTitles(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def card_schema() -> Schema:
    """Return the schema, with the ``task_args`` of every task that is registered."""
    tasks = {name: TASK_CLASSES[name].args_type for name in sorted(TASK_CLASSES.names())}
    options = [kind for kinds in CHOICES.values() for kind in kinds.values()]
    models: list[type[BaseModel]] = [Card, TransformerArgs, *tasks.values(), *options]
    refs, shared = models_json_schema(
        [(model, "validation") for model in dict.fromkeys(models)], schema_generator=_WithoutTitles
    )

    def when(key: str, name: str, section: str, model: type[BaseModel]) -> Schema:
        """Where `key` is `name`, `section` is a `model`, which may be left empty if it can be."""
        then: Schema = {"properties": {section: refs[model, "validation"]}}
        if any(field.is_required() for field in model.model_fields.values()):
            then["required"] = [section]
        else:
            then["properties"][section] = {"anyOf": [then["properties"][section], {"type": "null"}]}
        return {"if": {"properties": {key: {"const": name}}, "required": [key]}, "then": then}

    definitions = shared["$defs"]
    card = definitions.pop("Card")
    training, model = definitions["Training"], definitions["ModelSpec"]
    card["properties"]["task"]["enum"] = list(tasks)
    card["allOf"] = [when("task", name, "task_args", args) for name, args in tasks.items()]
    model["allOf"] = [when("name", TRANSFORMERS, "args", TransformerArgs)]
    for key, kinds in CHOICES.items():
        training["properties"][key]["enum"] = list(kinds)
        training["properties"][f"{key}_kwargs"]["type"] = ["object", "null"]
        rules = [when(key, name, f"{key}_kwargs", kind) for name, kind in kinds.items()]
        training.setdefault("allOf", []).extend(rules)
    for section in (card["properties"]["task_args"], model["properties"]["args"]):
        section["type"] = ["object", "null"]
    heading = {"title": "tdahub card", "description": "The recipe of a tdahub benchmark."}
    return {"$schema": GenerateJsonSchema.schema_dialect, **card, **heading, "$defs": definitions}
