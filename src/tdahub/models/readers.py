"""What turns rows into a transformer's inputs: its tokenizer, or its image processor.

Each is plain data that can name no code, and is stored in a bundle as transformers stores it.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from tdahub._progress import progress
from tdahub.data.examples import Examples
from tdahub.data.memory import allocate
from tdahub.data.table import Table
from tdahub.data.tokenizing import tokenize
from tdahub.errors import ConfigError, DataError
from tdahub.models.transformer_args import MAX_LENGTH, MAX_SIDE, TransformerArgs

TOKENIZER, TOKENIZER_CONFIG = "tokenizer.json", "tokenizer_config.json"
PREPROCESSOR = "preprocessor_config.json"
DEFAULT_MAX_LENGTH = 512
MAX_TOKENIZER_BYTES = 64 * 1024**2
_SPECIAL = [f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
_TEMPLATE = "chat_template"


@dataclass(frozen=True, eq=False)
class TextReader:
    vocabulary: str
    settings: Mapping[str, Any]

    @classmethod
    def of(cls, folder: Path, config: Any, args: TransformerArgs) -> Self:
        from transformers import AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(
            folder, config=config, trust_remote_code=False, local_files_only=True
        )
        if len(tokenizer) <= len(tokenizer.all_special_tokens) + 1:
            raise ValueError("it has no tokenizer files")
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token or tokenizer.unk_token
        if tokenizer.pad_token is None:
            raise ValueError("its tokenizer has no token to pad with")
        # Other added tokens may be for a part of the model that is not used, such as its vision.
        if (size := max(tokenizer.vocab_size, tokenizer.pad_token_id + 1)) > config.vocab_size:
            raise ValueError(f"its tokenizer has {size} tokens, its model {config.vocab_size}")
        backend = tokenizer.backend_tokenizer
        backend.no_truncation()
        backend.no_padding()
        positions = getattr(config, "max_position_embeddings", None) or 2**62
        most = min(positions, tokenizer.model_max_length)
        if args.max_length and args.max_length > most:
            raise ConfigError(
                f"model.args.max_length is over the {most} tokens that the model reads."
            )
        settings = {key: str(token) for key in _SPECIAL if (token := getattr(tokenizer, key))} | {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "model_input_names": list(tokenizer.model_input_names),
            "model_max_length": args.max_length or min(most, DEFAULT_MAX_LENGTH),
        }
        if template := args.chat_template or tokenizer.chat_template:
            settings[_TEMPLATE] = template  # or several, by name
        return cls(backend.to_str(), settings)

    def without_chat(self) -> Self:
        """A template that no row uses stays out of the bundle and its fingerprint."""
        return replace(self, settings={k: v for k, v in self.settings.items() if k != _TEMPLATE})

    def files(self) -> dict[str, str]:
        return {TOKENIZER: self.vocabulary, TOKENIZER_CONFIG: as_json(self.settings)}

    @cached_property
    def tokenizer(self) -> Any:
        from tokenizers import Tokenizer
        from transformers import PreTrainedTokenizerFast

        keys = [*_SPECIAL, "model_input_names", _TEMPLATE]
        return PreTrainedTokenizerFast(
            tokenizer_object=Tokenizer.from_str(self.vocabulary),
            model_max_length=min(int(self.settings["model_max_length"]), MAX_LENGTH),
            **{key: self.settings[key] for key in keys if key in self.settings},
        )

    def examples(self, table: Table, args: TransformerArgs, where: str) -> Examples:
        if table.texts is None:  # Blocks are tokens already.
            return table.examples(self.tokenizer.decode)
        return tokenize(
            table,
            self.tokenizer,
            generation=args.generates,
            where=where,
            head=args.head,
            special_tokens=bool(args.special_tokens),
        )


@dataclass(frozen=True, eq=False)
class ImageReader:
    settings: Mapping[str, Any]
    tokenizer = None

    @classmethod
    def of(cls, folder: Path, config: Any, args: TransformerArgs) -> Self:
        from transformers import AutoImageProcessor

        # Pillow's, whether or not torchvision is installed, so that every machine agrees.
        processor = AutoImageProcessor.from_pretrained(
            folder, config=config, backend="pil", trust_remote_code=False, local_files_only=True
        )
        settings = json.loads(processor.to_json_string())
        settings.pop("auto_map", None)
        if args.image_size:
            scale = args.image_size / cls(settings).pixels(torch.zeros(3, 8, 8)).shape[-1]
            for key in {"size", "crop_size"} & settings.keys():
                settings[key] = {name: round(scale * side) for name, side in settings[key].items()}
        return cls(settings)

    def without_chat(self) -> Self:
        return self

    def files(self) -> dict[str, str]:
        return {PREPROCESSOR: as_json(self.settings)}

    @cached_property
    def processor(self) -> Any:
        import transformers

        name = str(self.settings.get("image_processor_type"))
        kind = getattr(transformers, f"{name}Pil", None) if name.endswith("Processor") else None
        sizes = [value for key, value in self.settings.items() if key.endswith("size")]
        sides = [side for size in sizes if isinstance(size, dict) for side in size.values()]
        if kind is None or max(filter(None, sides), default=0) > 2 * MAX_SIDE:
            raise ValueError(f"its image processor, {name!r:.60}, is unknown or its size too large")
        return kind.from_dict(dict(self.settings))

    def pixels(self, image: torch.Tensor) -> torch.Tensor:
        """Return what the model reads of an image ``[C, H, W]`` with values from 0 to 1."""
        colours = (255 * image).round().byte().expand(3, -1, -1).numpy()
        found = self.processor(colours, input_data_format="channels_first")["pixel_values"]
        return torch.from_numpy(np.asarray(found[0], np.float32))

    def examples(self, table: Table, args: TransformerArgs, where: str) -> Examples:
        images = table.inputs
        if images.ndim != 4 or images.shape[1] not in (1, 3):
            raise DataError(
                f"head: {args.head} reads grey or colour images [C, H, W], and the rows of "
                f"{where} are {table.row_shape}."
            )
        if images.min() < -1e-3 or images.max() > 1 + 1e-3:
            raise DataError(
                f"The images of {where} must have values from 0 to 1, as the model's own "
                "preprocessing normalises them. Remove normalize from their transforms."
            )
        shape = self.pixels(images[0]).shape
        inputs = allocate([len(images), *shape], torch.float32, where)
        with progress(f"Preprocessing {where}", len(images)) as advance:
            for target, image in zip(inputs, images, strict=True):
                target.copy_(self.pixels(image))
                advance(1)
        return Examples(inputs, table.labels)


def byte_tokenizer() -> Any:
    """Return a tokenizer whose ids are UTF-8 bytes, for a model whose own is out of reach.

    A space joins a pair, whose second text has the type 1.
    """
    from tokenizers import Tokenizer, decoders, models, processors
    from transformers import PreTrainedTokenizerFast

    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    tokenizer.decoder = decoders.ByteFallback()
    tokenizer.post_processor = processors.TemplateProcessing(
        single="$A", pair="$A <0x20> $B:1", special_tokens=[("<0x20>", 0x20)]
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        pad_token="<pad>",
        model_max_length=2**31,
        model_input_names=["input_ids", "token_type_ids", "attention_mask"],
    )


def as_json(document: Mapping[str, Any]) -> str:
    return json.dumps(document, indent=1, sort_keys=True) + "\n"
