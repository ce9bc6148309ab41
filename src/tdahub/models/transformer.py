"""A transformers architecture and what it reads with, as plain data that can name no code."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, get_args

import torch
from torch import nn

from tdahub.data.examples import Examples
from tdahub.data.table import Table
from tdahub.data.text.examples import TextExamples
from tdahub.errors import ConfigError, DataError
from tdahub.models import readers
from tdahub.models.layers import freeze, fuse_activations
from tdahub.models.lora import add_adapters
from tdahub.models.readers import ImageReader, TextReader
from tdahub.models.transformer_args import MAX_CLASSES, Head, TransformerArgs
from tdahub.store.bundle import MODEL, Bundle
from tdahub.store.disk import write_text

CONFIG = "config.json"
MAX_BLOCKS = 256
# Keys that choose code to run, or that tell of the machine that wrote the file.
_DROPPED = ("auto_map", "custom_pipelines", "quantization_config", "dtype", "torch_dtype")
_DROPPED_ENDINGS = ("implementation", "transformers_version", "transformers_weights")
_COUNTS = ("layer", "layers", "groups", "experts", "labels", "depth", "depths", "blocks")
# transformers' own names for the heads, where they differ.
_TASKS = {"classification": "sequence_classification", "seq2seq_lm": "seq_to_seq_causal_lm"}


@dataclass(frozen=True, eq=False)
class Transformer:
    """All of a model but its weights. A build and a load both make theirs from this."""

    args: TransformerArgs
    settings: Mapping[str, Any]
    reader: TextReader | ImageReader

    @classmethod
    def stored(cls, args: TransformerArgs, bundle: Bundle, vocabulary: str | None = None) -> Self:
        """Read it from `bundle`. A slim one needs its tokenizer's `vocabulary`."""
        reader: TextReader | ImageReader
        if args.reads_images:
            reader = ImageReader(bundle.read_json(f"{MODEL}/{readers.PREPROCESSOR}"))
            _ = reader.processor
        else:
            reader = TextReader(
                vocabulary
                or bundle.read_text(f"{MODEL}/{readers.TOKENIZER}", readers.MAX_TOKENIZER_BYTES),
                bundle.read_json(f"{MODEL}/{readers.TOKENIZER_CONFIG}"),
            )
            _ = reader.tokenizer
        return cls(args, bundle.read_json(f"{MODEL}/{CONFIG}"), reader)

    def save(self, folder: Path) -> None:
        for name, text in (self.reader.files() | {CONFIG: readers.as_json(self.settings)}).items():
            write_text(folder / name, text)

    @property
    def tokenizer(self) -> Any:
        return self.reader.tokenizer

    def examples(self, table: Table, where: str) -> Examples:
        rows = self.reader.examples(table, self.args, where)
        if isinstance(rows, TextExamples) and rows.last_token >= self.settings.get(
            "vocab_size", 2**62
        ):
            token = self.tokenizer.convert_ids_to_tokens(rows.last_token)
            raise DataError(f"{where} has the token {token}, which the model has no weights for.")
        return rows

    def model_class(self) -> Any:
        return class_of(self.settings, self.args.head)

    def config(self) -> Any:
        return config_of(self.settings, self.args.head)

    def model(self, *, initialised: bool = True) -> nn.Module:
        """Return a model with random weights or, for a checkpoint to fill, with arbitrary ones."""
        from transformers.initialization import no_init_weights

        kind, config = self.model_class(), self.config()
        if initialised:
            return self.adapted(self.prepared(kind(config)), random=True)
        with no_init_weights():
            model = kind(config)
        model.tie_weights()
        return self.adapted(self.prepared(model))

    def prepared(self, model: nn.Module) -> nn.Module:
        if self.args.freeze is not None and not next(model.parameters()).is_meta:
            freeze(model, self.args.freeze)
        fuse_activations(model)
        return model.to(torch.float32).eval()

    def adapted(self, model: nn.Module, *, random: bool = False) -> nn.Module:
        """Give a `prepared` model the card's adapters, which are drawn anew."""
        if self.args.lora and not next(model.parameters()).is_meta:
            add_adapters(model, self.args.lora, head=not self.args.generates, random=random)
        return model


def class_of(settings: Mapping[str, Any], head: Head) -> Any:
    """Return the class that transformers itself has for these settings and this head."""
    import transformers

    kind = settings.get("model_type")
    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        raise ConfigError(
            f"transformers {transformers.__version__} has no model type {kind!r:.60}, and "
            "tdahub never runs a model's own code. Upgrade transformers, or choose another."
        )
    config_class = transformers.CONFIG_MAPPING[kind]

    def classes(name: str) -> Any:
        return getattr(transformers, f"MODEL_FOR_{_TASKS.get(name, name).upper()}_MAPPING")

    # A model made of any other models could name them, and have them downloaded. timm's does so.
    closed = kind != "timm_wrapper" and all(
        issubclass(part, transformers.PreTrainedConfig)
        and part is not transformers.PreTrainedConfig
        and not part.sub_configs
        for part in config_class.sub_configs.values()
    )
    if not closed or config_class not in classes(head):
        able = [name for name in get_args(Head) if closed and config_class in classes(name)]
        advice = f"Its heads are {', '.join(able)}." if able else "Choose another model."
        raise ConfigError(f"A model of type {kind} cannot be used with head: {head}. {advice}")
    found = classes(head)[config_class]
    return found[0] if isinstance(found, tuple) else found


def config_of(settings: Mapping[str, Any], head: Head) -> Any:
    return class_of(settings, head).config_class(**_plain("", dict(settings)))


def _plain(key: str, value: Any) -> Any:
    """Return a setting without what may not be read, at any depth."""
    if isinstance(value, dict) and value.keys() == {"__float__"}:  # JSON has no infinity
        return float(value["__float__"])
    if isinstance(value, dict):
        return {
            name: _plain(name, item)
            for name, item in value.items()
            if not (name.startswith("_") or name in _DROPPED or name.endswith(_DROPPED_ENDINGS))
        }
    if isinstance(value, list):
        return [_plain(key, item) for item in value]
    # These size Python lists, which no check of the weights would stop in time.
    most = MAX_CLASSES if key == "num_labels" else MAX_BLOCKS
    if key.endswith(_COUNTS) and isinstance(value, int) and value > most:
        raise ConfigError(f"The model's {key}, {value:,}, is over the limit of {most:,}.")
    return value
