"""A pretrained encoder that turns a text into one vector, as sentence-transformers does."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from tdahub.config.documents import read_json
from tdahub.data.text.padding import like_lengths
from tdahub.errors import ConfigError
from tdahub.models.model_files import downloaded
from tdahub.models.pretrained import reading
from tdahub.models.readers import DEFAULT_MAX_LENGTH

_TOKENS = 2048  # in a batch


class TextEncoder:
    """The model `name`, on the Hub or in a folder. It pools by the "mean" or the "cls" token."""

    def __init__(
        self, name: str, revision: str | None, pooling: str, device: torch.device, offline: bool
    ) -> None:
        from transformers import AutoModel, AutoTokenizer

        if not (folder := Path(name).expanduser()).is_dir():
            folder = downloaded(name, revision, offline, "revision")
        modules, settings = folder / "modules.json", folder / "sentence_bert_config.json"
        for module in read_json(modules) if modules.exists() else ():
            if not module["type"].endswith(("Transformer", "Pooling", "Normalize")):
                raise ConfigError(f"{name} needs a {module['type']}. Name an encoder without one.")
        safe = {"local_files_only": True, "trust_remote_code": False}
        with reading(name):
            self._tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="right", **safe)
            model, report = AutoModel.from_pretrained(
                folder, dtype=torch.float32, use_safetensors=True, use_kernels=False,
                output_loading_info=True, **safe,
            )  # fmt: skip
            if missing := [key for key in report["missing_keys"] if "pooler" not in key]:
                raise ValueError(f"it has no weights for {min(missing)}")
        stated = read_json(settings).get("max_seq_length") if settings.exists() else None
        self._max_length = stated or min(self._tokenizer.model_max_length, DEFAULT_MAX_LENGTH)
        self._model, self._pooling = model.to(device).eval(), pooling

    @torch.no_grad()
    def __call__(self, texts: Sequence[str]) -> Tensor:
        """Return ``[len(texts), D]`` vectors of length 1, on the CPU. A long text loses its end."""
        rows = self._tokenizer(list(texts), truncation=True, max_length=self._max_length)
        vectors = torch.empty(len(texts), self._model.config.hidden_size)
        lengths = torch.tensor([len(ids) for ids in rows["input_ids"]])
        for places in like_lengths(lengths, _TOKENS, self._model):
            batch = {key: [rows[key][place] for place in places.tolist()] for key in rows}
            inputs = self._tokenizer.pad(batch, return_tensors="pt").to(self._model.device)
            hidden = self._model(**inputs).last_hidden_state * inputs["attention_mask"][..., None]
            # A sum has the direction of the mean.
            vectors[places] = (hidden[:, 0] if self._pooling == "cls" else hidden.sum(1)).cpu()
        return torch.nn.functional.normalize(vectors)
