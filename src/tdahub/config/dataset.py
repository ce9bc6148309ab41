"""The part of a card that says which rows to read and how to prepare them."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from tdahub.config.strict import Strict

BUILTIN_PREFIX = "builtin:"
# In a stored card, this stands where a path or a Python object was.
LOCAL_PREFIX = "local:"
TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".data", ".jsonl", ".ndjson", ".json")
FILE_SUFFIXES = (*TEXT_SUFFIXES, ".gz", ".parquet", ".xlsx", ".npy", ".npz")
# The data sets of a card itself. They share the training data's classes.
ROLES = ("train", "eval", "val", "tune")
# The keys that say how a file spells its cells.
SPELLING = ("decimal", "header", "separator", "encoding")
# One part of a name. It starts with no dot and holds no slash, so it cannot leave a folder.
NAME = r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,95}"
Name = Annotated[str, Field(pattern=rf"^{NAME}$")]
HUB_NAME = rf"{NAME}/{NAME}"
_NAMED = rf"{HUB_NAME}|{BUILTIN_PREFIX}{NAME}|{LOCAL_PREFIX}{NAME}"
# YAML reads the name of a column called 2024 as a number.
Column = Annotated[
    str,
    BeforeValidator(
        lambda name: str(name) if type(name) is int else name, json_schema_input_type=str | int
    ),
]
Side = Annotated[int, Field(gt=0, le=1024)]


class Normalize(Strict):
    """``(x − mean) / std``, with one value or one for each channel."""

    mean: float | list[float]
    std: PositiveFloat | list[PositiveFloat]


class Transform(Strict):
    """One step of a data set's ``transforms``."""

    normalize: Normalize | None = None
    resize: Side | tuple[Side, Side] | None = None
    channels: int | None = Field(None, description="1 for grey, 3 for colour")

    @model_validator(mode="after")
    def _has_one_step(self) -> Self:
        if sum(value is not None for _, value in self) != 1:
            raise ValueError("give each of normalize, resize and channels its own list item")
        if self.channels not in (None, 1, 3):
            raise ValueError(f"channels must be 1 or 3, not {self.channels}")
        return self

    @property
    def size(self) -> tuple[int, int] | None:
        """The height and width to resize to."""
        return (self.resize, self.resize) if isinstance(self.resize, int) else self.resize


class Part(Strict):
    """The stretch from `start` to `stop`, as shares, of a shuffle of the rows under `seed`."""

    start: float = Field(0.0, ge=0, le=1)
    stop: float = Field(1.0, ge=0, le=1)
    seed: int = Field(0, ge=0)


class Blocks(Strict):
    """Rows of `size` tokens, cut from each `lines` lines joined or, by default, from all."""

    size: int = Field(ge=2)
    lines: PositiveInt | None = None


class DatasetSpec(Strict):
    """Which rows to read, and how."""

    source: str = Field(
        max_length=4096,
        description="a file or image folder, a Hub data set (org/name) or builtin:digits",
    )
    split: Name = "train"
    config: Name | None = None
    revision: str | None = None
    input: Column | Annotated[list[Column], Field(min_length=1)] | None = Field(
        None, description="the columns that the model reads"
    )
    label: Column | Annotated[list[Column], Field(min_length=1)] | None = Field(
        None, description="the column of classes or completions, or the columns to predict"
    )
    ignore: list[Column] | None = Field(None, description="columns that `input` leaves out")
    categorical: list[Column] | None = Field(
        None, description="columns whose cells are categories, exactly as written"
    )
    standardize: bool | None = Field(None, description="by default, only a local file's numbers")
    decimal: Literal[".", ","] | None = Field(None, description="for numbers such as 1,234")
    header: bool | None = Field(None, description="whether a file's first row names its columns")
    separator: Literal[",", ";", "|", "tab", "space", "none"] | None = Field(
        None, description="what is between a file's cells; none for one text on each line"
    )
    encoding: str | None = Field(None, description="of a text file, such as windows-1251")
    chat: bool | None = Field(
        None, description="whether a prompt and its answer are written in the chat template"
    )
    missing: Literal["fill", "drop"] | None = Field(
        None, description="what becomes of missing values; by default they are refused"
    )
    classes: Annotated[list[Column], Field(min_length=1)] | None = Field(
        None, description="keeps only the rows with these labels"
    )
    min_words: PositiveInt | None = Field(None, description="drops shorter rows of text")
    max_tokens: PositiveInt | None = Field(None, description="drops longer rows of text")
    blocks: Blocks | None = None
    offset: int = Field(0, ge=0)
    limit: PositiveInt | None = None
    part: Part | None = None
    transforms: list[Transform] = Field([], max_length=16)

    @field_validator("source")
    @classmethod
    def _names_a_data_set(cls, source: str) -> str:
        if not is_path(source) and not re.fullmatch(_NAMED, source):
            raise ValueError(
                f"{source!r} is not a file or image folder, a Hub data set (org/name) or "
                "builtin:digits. Download what is at an address, and give its path"
            )
        return source

    @field_validator("separator", mode="before")
    @classmethod
    def _may_be_named(cls, given: Any) -> Any:
        return (
            {"\t": "tab", "\\t": "tab", " ": "space", "None": "none"}.get(given, given)
            if isinstance(given, str)
            else given
        )

    @field_validator("encoding")
    @classmethod
    def _names_a_codec(cls, name: str | None) -> str | None:
        try:
            "a".encode(name or "utf-8")
        except LookupError:
            raise ValueError(f"{name!r} is no encoding. One is windows-1252") from None
        return name

    @model_validator(mode="after")
    def _fits_its_source(self) -> Self:
        if self.path and (self.config or self.revision):
            raise ValueError(f"config and revision are for the Hub, and {self.source} is a path")
        for key in ("header", "separator", "encoding"):
            if getattr(self, key) is not None and not self.path:
                raise ValueError(f"{key} is for files, and {self.source} is none")
        if self.blocks and (self.min_words or self.max_tokens):
            raise ValueError("blocks joins all lines. Remove min_words and max_tokens")
        return self

    @property
    def columns(self) -> list[str]:
        """Every column that a key names."""
        keys = (self.input, self.label, self.ignore, self.categorical)
        return [name for key in keys for name in ([key] if isinstance(key, str) else key or ())]

    @property
    def is_builtin(self) -> bool:
        return self.source.startswith(BUILTIN_PREFIX)

    @property
    def path(self) -> Path | None:
        """The file or folder to read. A stored card has none."""
        return Path(self.source) if is_path(self.source) else None

    @property
    def is_local(self) -> bool:
        """Whether the rows are the user's own, and so may change under the same card."""
        return self.path is not None or self.source.startswith(LOCAL_PREFIX)

    @property
    def origin(self) -> tuple[str | None, ...]:
        """What two data sets have in common if they take rows from one table."""
        return (self.source,) if self.is_local else (self.source, self.config, self.split)

    def __str__(self) -> str:
        if self.is_local:
            return self.source
        return f"{self.source}{f'/{self.config}' if self.config else ''} (split {self.split})"

    def overlaps(self, other: "DatasetSpec") -> bool:
        """Say whether the two may take a row in common."""
        if self.origin != other.origin:
            return False
        mine, theirs = ((x.min_words, x.max_tokens, x.blocks, x.classes) for x in (self, other))
        if mine != theirs:  # they count rows differently
            return True
        one_run = (self.offset, self.limit) == (other.offset, other.limit)
        if one_run and self.part and other.part and self.part.seed == other.part.seed:
            return self.part.start < other.part.stop and other.part.start < self.part.stop
        first, second = sorted((self, other), key=lambda spec: spec.offset)
        return first.limit is None or first.offset + first.limit > second.offset


def is_path(source: str) -> bool:
    """Say whether `source` is neither a name nor an address."""
    return bool(source) and not re.match(rf"(?:{_NAMED})$|[A-Za-z0-9]{{2,}}:|.*\0", source, re.S)
