"""A transformers architecture and its tokenizer, as plain data that can name no code."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
from pydantic import Field, NonNegativeInt, field_validator
from torch import nn

from tdahub.config.strict import Strict
from tdahub.errors import ConfigError
from tdahub.models.layers import freeze
from tdahub.store.atomic import write_text

CONFIG, TOKENIZER, TOKENIZER_CONFIG = "config.json", "tokenizer.json", "tokenizer_config.json"
SPECIAL_TOKENS = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")
MAX_BLOCKS = 256
MAX_CLASSES = 100_000
MAX_LENGTH = 2**17
MAX_TOKENIZER_BYTES = 64 * 1024**2
# Keys that choose code to run, or that tell of the machine that wrote the file.
_DROPPED = ("auto_map", "custom_pipelines", "quantization_config", "dtype", "torch_dtype")
_DROPPED_ENDINGS = ("implementation", "transformers_version", "transformers_weights")


class TransformerArgs(Strict):
    """The ``model.args`` of ``transformers``."""

    pretrained: str = Field(description="a model on the Hub (org/name), or a local folder")
    revision: str | None = None
    head: Literal["classification", "causal_lm"] = "classification"
    num_outputs: int | None = Field(None, ge=1, le=MAX_CLASSES)
    freeze: NonNegativeInt | list[str] | None = None
    max_length: Annotated[int, Field(ge=4, le=MAX_LENGTH)] | None = None
    dropout: float | None = Field(None, ge=0, lt=1)

    @field_validator("head", mode="before")
    @classmethod
    def _in_lower_case(cls, name: Any) -> Any:
        return name.strip().lower() if isinstance(name, str) else name


@dataclass(frozen=True, eq=False)
class Transformer:
    """All of a model but its weights. A build and a load both make theirs from this."""

    args: TransformerArgs
    settings: Mapping[str, Any]
    vocabulary: str
    tokenizer_settings: Mapping[str, Any]

    def save(self, folder: Path) -> None:
        write_text(folder / TOKENIZER, self.vocabulary)
        for name, document in (
            (CONFIG, self.settings),
            (TOKENIZER_CONFIG, self.tokenizer_settings),
        ):
            write_text(folder / name, json.dumps(document, indent=1, sort_keys=True) + "\n")

    @cached_property
    def tokenizer(self) -> Any:
        return self.new_tokenizer()

    def new_tokenizer(self) -> Any:
        from tokenizers import Tokenizer
        from transformers import PreTrainedTokenizerFast

        keys = [*(f"{role}_token" for role in SPECIAL_TOKENS), "model_input_names"]
        given = {
            key: self.tokenizer_settings[key] for key in keys if key in self.tokenizer_settings
        }
        return PreTrainedTokenizerFast(
            tokenizer_object=Tokenizer.from_str(self.vocabulary),
            model_max_length=min(int(self.tokenizer_settings["model_max_length"]), MAX_LENGTH),
            **given,
        )

    def model_class(self) -> Any:
        """Return the class that transformers itself has for these settings and this head."""
        import transformers

        kind, head = self.settings.get("model_type"), self.args.head
        if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
            raise ConfigError(
                f"transformers {transformers.__version__} has no model type {kind!r:.60}, and "
                "tdahub never runs a model's own code. Upgrade transformers, or choose another."
            )
        config_class = transformers.CONFIG_MAPPING[kind]
        classes = {
            "classification": transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
            "causal_lm": transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
        }[head]
        # A model made of other models could name them, and have them downloaded.
        if config_class not in classes or config_class.sub_configs:
            raise ConfigError(f"A model of type {kind} cannot be used with head: {head}.")
        return classes[config_class]

    def config(self) -> Any:
        config_class = self.model_class().config_class
        settings = {
            key: value
            for key, value in self.settings.items()
            if not (key.startswith("_") or key in _DROPPED or key.endswith(_DROPPED_ENDINGS))
        }
        for key, value in settings.items():
            # These size Python lists, which no check of the weights would stop in time.
            most = MAX_CLASSES if key == "num_labels" else MAX_BLOCKS
            counts = key.endswith(("layer", "layers", "groups", "experts", "labels"))
            if counts and isinstance(value, int) and value > most:
                raise ConfigError(f"The model's {key}, {value:,}, is over the limit of {most:,}.")
        return config_class(**settings)

    def model(self, *, initialised: bool = True) -> nn.Module:
        """Return a model with random weights or, for a checkpoint to fill, with arbitrary ones."""
        from transformers.initialization import no_init_weights

        kind, config = self.model_class(), self.config()
        if initialised:
            return self.prepared(kind(config))
        with no_init_weights():
            model = kind(config)
        model.tie_weights()
        return self.prepared(model)

    def prepared(self, model: nn.Module) -> nn.Module:
        if self.args.freeze is not None and not next(model.parameters()).is_meta:
            freeze(model, self.args.freeze)
        return model.to(torch.float32).eval()
