"""The card: the recipe of a benchmark."""

import os
import re
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, JsonValue, ValidationInfo, field_validator, model_validator
from pydantic_core import to_jsonable_python

from tdahub.config import quanda
from tdahub.config.builtin import CREDIT_KEYS
from tdahub.config.dataset import LOCAL_PREFIX, NAME, DatasetSpec, Name, is_path
from tdahub.config.documents import check_size, read_yaml
from tdahub.config.local_paths import (
    anchored,
    data_sections,
    is_spelt_as_path,
    truth_files,
    without_paths,
)
from tdahub.config.strict import Strict
from tdahub.config.training import Training
from tdahub.errors import ConfigError

# Where a bundle is kept and when it is built say nothing of what it is.
PLACEMENT_KEYS = frozenset({"bench_save_dir", "repo_id", "auto_build"})
# Only a card that the user gave may name local paths; one from a bundle never does.
_USERS_OWN = "the user's own card"
TRANSFORMERS = "transformers"

# What a row holds: numbers or an image and a class, text and a class, a prompt and its answer,
# a question with its choices, or words and their tags.
Kind = Literal["tensors", "text", "generation", "choices", "words"]
_KINDS: dict[str, Kind] = {
    "causal_lm": "generation",
    "seq2seq_lm": "generation",
    "multiple_choice": "choices",
    "token_classification": "words",
    "image_classification": "tensors",
}


class _Registered(Strict):
    name: str
    args: dict[str, JsonValue] = Field({})

    @field_validator("args", mode="before")
    @classmethod
    def _as_stored(cls, args: Any) -> Any:
        """Make lists of tuples, as the bundle's YAML will."""
        return {} if args is None else to_jsonable_python(args)


class ObjectiveSpec(_Registered):
    model_config = ConfigDict(json_schema_extra={"type": ["string", "object"]})

    @model_validator(mode="before")
    @classmethod
    def _may_be_a_name(cls, given: Any) -> Any:
        return {"name": given} if isinstance(given, str) else given


class ModelSpec(_Registered):
    @property
    def head(self) -> str | None:
        """What a transformers model predicts."""
        named = str(self.args.get("head", "classification")).strip().lower()
        return named if self.name == TRANSFORMERS else None

    @property
    def folder(self) -> Path | None:
        """The local folder of a pretrained model, if the card names one."""
        given = self.args.get("pretrained") if self.name == TRANSFORMERS else None
        if not isinstance(given, str):
            return None
        path = Path(given).expanduser()
        return path if is_spelt_as_path(given) or os.path.isdir(path) else None

    def stored(self) -> Self:
        if self.folder is None:
            return self
        name = f"{LOCAL_PREFIX}{self.folder.resolve().name}"
        return self.model_copy(update={"args": self.args | {"pretrained": name}})


class Card(Strict):
    """A validated card. ``task_args`` are checked by the task that they belong to."""

    id: Name
    description: str | None = Field(None, max_length=4000)
    license: Name | None = None
    authors: list[Annotated[str, Field(min_length=1, max_length=200)]] | None = Field(
        None, max_length=500
    )
    citation: str | None = Field(None, max_length=20_000, description="BibTeX")
    task: str
    task_args: dict[str, Any] = Field({})
    seed: int = Field(42, ge=0, lt=2**63)
    model: ModelSpec
    objective: ObjectiveSpec | None = None
    training: Training | None = None
    train_dataset: DatasetSpec
    eval_dataset: DatasetSpec | None = None
    val_dataset: DatasetSpec | None = None
    tune_dataset: DatasetSpec | None = None
    explanations_group: Name | None = None
    repo_id: str | None = Field(None, pattern=rf"^({NAME}/)?{NAME}$")
    auto_build: bool = True
    bench_save_dir: Path | None = None

    @field_validator("task", "license")
    @classmethod
    def _in_lower_case(cls, name: str | None) -> str | None:
        return name and name.lower()

    @field_validator("citation")
    @classmethod
    def _is_bibtex(cls, text: str | None) -> str | None:
        if text and not (re.search(r"@\w+\s*{", text) and text.count("{") == text.count("}")):
            raise ValueError("it must be BibTeX, such as @article{…}, with every brace closed")
        return text and text.strip()

    @field_validator("task_args", mode="before")
    @classmethod
    def _may_be_left_empty(cls, args: Any) -> Any:
        return {} if args is None else args

    @model_validator(mode="after")
    def _keeps_its_rows_apart(self) -> Self:
        if (
            self.tune_dataset
            and self.eval_dataset
            and self.tune_dataset.overlaps(self.eval_dataset)
        ):
            raise ValueError(
                "tune_dataset and eval_dataset share rows. Separate them with offset and limit"
            )
        for key in ("eval_dataset", "val_dataset", "tune_dataset"):
            spec = getattr(self, key)
            if not spec or not spec.overlaps(self.train_dataset):
                continue
            if spec.path and (spec.split != "train" or "split" not in spec.model_fields_set):
                raise ValueError(
                    f"{key} takes rows that are trained on, as one file has no splits. Give "
                    f"train_dataset `part: {{stop: 0.8}}` and {key} `part: {{start: 0.8}}`, with "
                    "the same offset and limit; `split: train` says that sharing rows is meant"
                )
            if "split" not in spec.model_fields_set:
                raise ValueError(
                    f"{key} has no split, and so takes rows that are trained on. Give its split; "
                    "`split: train` says that this is meant"
                )
        return self

    @model_validator(mode="after")
    def _names_no_path_unless_the_users_own(self, info: ValidationInfo) -> Self:
        if info.context == _USERS_OWN:
            return self
        plain = {key: dict(value) if isinstance(value, Strict) else value for key, value in self}
        keys = [key for key, data in data_sections(plain) if is_path(str(data["source"]).strip())]
        keys += [f"task_args.truth.{key}" for key, _ in truth_files(plain)]
        if self.model.folder and is_spelt_as_path(str(self.model.args["pretrained"])):
            keys.append("model.args.pretrained")
        if keys:
            raise ValueError(f"{keys[0]} names a local path, which a stored card must not")
        return self

    @property
    def kind(self) -> Kind:
        return _KINDS.get(self.model.head, "text") if self.model.head else "tensors"

    def stored(self) -> "Card":
        """Return the card as its bundle holds it, with no local path and no credit."""
        changes: dict[str, Any] = {"model": self.model.stored(), **dict.fromkeys(CREDIT_KEYS)}
        specs = {key: dict(spec) for key, spec in self if isinstance(spec, DatasetSpec)}
        for key, value in without_paths(specs | {"task_args": self.task_args}).items():
            changes[key] = DatasetSpec(**value) if key in specs else value
        return self.model_copy(update=changes)

    def to_dict(self) -> dict[str, Any]:
        """Return the card as plain data, without the local ``bench_save_dir``."""
        return self.model_dump(mode="json", exclude={"bench_save_dir"}, exclude_none=True)

    def differences(self, other: "Card") -> list[str]:
        """Return the top-level keys in which the two recipes differ."""
        ignored = PLACEMENT_KEYS | CREDIT_KEYS
        return [key for key, value in self if key not in ignored and value != getattr(other, key)]


CardLike = Card | Mapping[str, Any] | str | PathLike[str]


def load_card(
    config: CardLike,
    *,
    defaults: Mapping[str, Any] | None = None,
    replaced: Mapping[str, Any] | None = None,
    folder: Path = Path(),
) -> Card:
    """Return the card in a dict or a YAML file, in tdahub's format or quanda's.

    Local paths are relative to the card's file or, for a dict, to `folder`.
    `defaults` fill the keys that the card lacks, and `replaced` overrule it.
    """
    if isinstance(config, Card):
        if not replaced:
            return config
        config = config.model_dump(exclude_none=True)
    if isinstance(config, str | PathLike):
        path = Path(config).expanduser()
        where, raw, folder = f"The card {config}", read_yaml(path), path.parent
    else:
        where, raw = "The card", config
        check_size(raw, where)
    if not isinstance(raw, Mapping):
        raise ConfigError(f"{where} must be a mapping with keys such as id, task and model.")
    plain = quanda.translate(raw) if quanda.is_quanda(raw) else raw
    plain = {**(defaults or {}), **plain, **(replaced or {})}
    return Card.parse(anchored(plain, folder), where, context=_USERS_OWN)
