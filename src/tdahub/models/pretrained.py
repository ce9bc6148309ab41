"""A pretrained transformer, from the Hub or a folder, as the start of every fine-tuning."""

import copy
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from tdahub._progress import notice
from tdahub.config.card import TRANSFORMERS, ModelSpec
from tdahub.errors import ConfigError, TdahubError
from tdahub.models.layers import is_new
from tdahub.models.lora import merged
from tdahub.models.model_files import ModelFiles
from tdahub.models.readers import PREPROCESSOR, TOKENIZER_CONFIG, ImageReader, TextReader
from tdahub.models.registry import register_model
from tdahub.models.transformer import CONFIG, Transformer, config_of
from tdahub.models.transformer_args import TransformerArgs

# Of a model that also sees or hears, only the language model is used. These rename its weights.
_TEXT = "text_config"
_TEXT_KEYS = {r"^language_model\.": "", r"^model\.language_model\.": "model."}


@dataclass(frozen=True, eq=False)
class PretrainedSource:
    """A card's model: its files, and what they describe."""

    files: ModelFiles
    transformer: Transformer

    @staticmethod
    def of(
        spec: ModelSpec, *, offline: bool = False, pins: dict[str, str] | None = None
    ) -> "PretrainedSource":
        args = TransformerArgs.parse(spec.args, "model.args")
        with reading(args.pretrained):
            files = ModelFiles.of(spec, args, offline, pins or {})
            if files.is_quantized():
                raise ConfigError(
                    f"{args.pretrained} is quantized, and gradients need its weights as floats. "
                    "Name the model that it was made from, or dequantize it and save_pretrained it."
                )
            if files.adapter and not args.lora:
                notice(
                    f"The adapter {args.pretrained} is merged into its model, whose own weights "
                    "are then trained. To train a new adapter instead, add model.args.lora."
                )
            return PretrainedSource(files, _described(files, args))

    def for_data(self, classes: int, *, chat: bool = False) -> "PretrainedSource":
        """Size a classifier's head: by ``num_outputs`` if the card has it, else by the data."""
        transformer = self.transformer
        args, settings, reader = transformer.args, dict(transformer.settings), transformer.reader
        if args.head.endswith("classification"):
            settings["num_labels"] = args.num_outputs or classes
        reader = reader if chat else reader.without_chat()
        return replace(self, transformer=Transformer(args, settings, reader))

    def start(self) -> "Pretrained":
        transformer, args, files = self.transformer, self.transformer.args, self.files
        with reading(args.pretrained):
            is_part = transformer.settings["model_type"] != files.settings()["model_type"]
            model, report = transformer.model_class().from_pretrained(
                files.folder,
                config=transformer.config(),
                dtype=torch.float32,
                use_safetensors=True,
                local_files_only=True,
                use_kernels=False,  # which are code from the Hub
                ignore_mismatched_sizes=True,
                output_loading_info=True,
                key_mapping=_TEXT_KEYS if is_part else None,
            )
            new = {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}
            if lacking := sorted(name for name in new if args.generates or not is_new(model, name)):
                raise ConfigError(
                    f"{args.pretrained} has no weights that fit {', '.join(lacking[:3])}, which "
                    f"head: {args.head} needs. Choose a model that was pretrained for it."
                )
            # The weights may be a map of the file, which can change or vanish under a long build.
            model = copy.deepcopy(model)
            if files.adapter:
                before = {name: w for name, w in model.named_parameters() if name in new}
                model = merged(model, files.adapter)
                # The adapter may have brought a trained head.
                new = {name for name, w in model.named_parameters() if w is before.get(name)}
        versions = [weight._version for weight in model.parameters()]
        model = transformer.prepared(model)
        if args.head == "causal_lm":
            _require_causal(model, args)
        is_constant = versions == [weight._version for weight in model.parameters()]
        return Pretrained(model, sorted(new), transformer.adapted, is_constant)


@dataclass(frozen=True, eq=False)
class Pretrained:
    """Calling it gives a copy of `model`, with its `new` parameters and adapters drawn afresh."""

    model: nn.Module
    new: list[str]
    adapted: Callable[[nn.Module], nn.Module]
    is_constant: bool  # RWKV is not: it rescales its weights in place as it runs.

    @torch.no_grad()
    def __call__(self, *, share_frozen: bool = False) -> nn.Module:
        """With `share_frozen`, nothing may write to the frozen weights, which are not copied."""
        shared = {
            id(weight): nn.Parameter(weight.data, weight.requires_grad)
            for name, weight in self.model.named_parameters()
            if share_frozen and self.is_constant and name not in self.new
        }
        model = copy.deepcopy(self.model, dict(shared))
        spread = getattr(model.config, "initializer_range", 0.02)
        for name, parameter in model.named_parameters():
            if name in self.new and parameter.ndim > 1:
                parameter.normal_(0, spread)
            elif name in self.new and name.endswith("bias"):
                parameter.zero_()
        model = self.adapted(model)  # Only now is it known what is frozen.
        for weight in shared.values():
            if weight.requires_grad:
                weight.data = weight.data.clone()
        return model


@register_model(TRANSFORMERS)
def pretrained_model(**args: Any) -> nn.Module:
    return PretrainedSource.of(ModelSpec(name=TRANSFORMERS, args=args)).for_data(2).start()()


def _described(files: ModelFiles, args: TransformerArgs) -> Transformer:
    settings = files.settings()
    if isinstance(settings.get(_TEXT), dict) and not args.reads_images:
        settings = settings[_TEXT]
    for key in ("id2label", "label2id", "num_labels", "problem_type", "architectures"):
        settings.pop(key, None)
    config = config_of(settings, args.head)
    # With today's defaults written out, a later transformers makes the same model.
    settings = json.loads(config.to_json_string(use_diff=False))
    for key in ("id2label", "label2id", "transformers_version", "_name_or_path"):
        settings.pop(key, None)
    if args.dropout is not None:
        rates = [key for key in settings if "dropout" in key or key.endswith("pdrop")]
        settings |= {key: args.dropout for key in rates if isinstance(settings[key], float)}
    if args.reads_images:
        images = ImageReader.of(files.with_file(PREPROCESSOR), config, args)
        return Transformer(args, settings, images)
    text = TextReader.of(files.with_file(TOKENIZER_CONFIG), config, args)
    settings |= {"use_cache": False, "pad_token_id": text.tokenizer.pad_token_id}
    return Transformer(args, settings, text)


@torch.no_grad()
def _require_causal(model: nn.Module, args: TransformerArgs) -> None:
    first, second = model(input_ids=torch.tensor([[5, 6, 7], [5, 8, 9]])).logits[:, 0]
    if (first - second).abs().max() > 1e-4 * first.abs().max():
        raise ConfigError(
            f"{args.pretrained} reads the tokens that it is to predict, so it is no causal "
            "language model. Use head: classification, or a model such as GPT-2."
        )


@contextmanager
def reading(name: str) -> Iterator[None]:
    """Report any fault as one message, in place of the library's own logs and bars."""
    from transformers.utils import logging

    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    except TdahubError:
        raise
    except Exception as error:  # transformers and tokenizers raise errors of every kind
        raise ConfigError(
            f"Cannot read the model {name}: {str(error).rstrip('.')}. It needs "
            f"{CONFIG}, a tokenizer or image processor, and safetensors weights."
        ) from error
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()
