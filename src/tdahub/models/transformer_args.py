"""The ``model.args`` of a card's transformers model."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, field_validator, model_validator

from tdahub.config.strict import Strict, in_lower_case

MAX_CLASSES = 100_000
MAX_LENGTH = 2**17
MAX_SIDE = 1024

Head = Literal[
    "classification",
    "causal_lm",
    "seq2seq_lm",
    "multiple_choice",
    "token_classification",
    "image_classification",
]


class Lora(Strict):
    """Low-rank adapters, which are trained in place of the pretrained weights."""

    r: int = Field(8, ge=1, le=512)
    alpha: PositiveFloat | None = Field(None, description="by default twice r")
    dropout: float = Field(0.0, ge=0, lt=1)
    target_modules: Annotated[list[str], Field(min_length=1)] | None = Field(
        None, description="the ends of layers' names; by default every linear layer"
    )


class TransformerArgs(Strict):
    """The ``model.args`` of ``transformers``."""

    pretrained: str = Field(description="a model or LoRA adapter: org/name on the Hub, or a folder")
    revision: str | None = None
    head: Head = "classification"
    num_outputs: int | None = Field(None, ge=1, le=MAX_CLASSES)
    freeze: NonNegativeInt | list[str] | None = None
    lora: Lora | None = None
    frozen_once: bool | None = Field(
        None, description="whether checkpoints share one file of the frozen weights"
    )
    max_length: Annotated[int, Field(ge=4, le=MAX_LENGTH)] | None = None
    special_tokens: bool | None = Field(
        None, description="whether text that spells a special token, such as [SEP], is that token"
    )
    chat_template: str | None = Field(
        None, description="a template in Jinja, in place of the model's own"
    )
    image_size: int | None = Field(None, ge=8, le=MAX_SIDE)
    dropout: float | None = Field(None, ge=0, lt=1)

    _in_lower_case = field_validator("head", mode="before")(in_lower_case)

    @field_validator("lora", mode="before")
    @classmethod
    def _is_not_left_empty(cls, given: Any) -> Any:
        if given is None:
            raise ValueError("write `lora: {}` for adapters with the defaults, or leave lora out")
        return given

    @model_validator(mode="after")
    def _fits_the_head(self) -> Self:
        for key in ("max_length", "special_tokens") if self.reads_images else ("image_size",):
            if getattr(self, key) is not None:
                raise ValueError(f"{key} does not apply to head: {self.head}")
        if self.chat_template and (self.head != "causal_lm" or "{" not in self.chat_template):
            raise ValueError("chat_template is the text of a template, for head: causal_lm")
        return self

    @property
    def reads_images(self) -> bool:
        return self.head == "image_classification"

    @property
    def generates(self) -> bool:
        return self.head in ("causal_lm", "seq2seq_lm")

    @property
    def stores_frozen_once(self) -> bool:
        """A card that could be built with whole checkpoints keeps them, and so its fingerprint."""
        if self.frozen_once is not None:
            return self.frozen_once
        return self.lora is not None or self.head not in ("classification", "causal_lm")
