"""An explainer's own copy of a text classifier or a causal language model."""

import zlib
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from tdahub.data.batches import Inputs
from tdahub.data.text.examples import TextExamples
from tdahub.data.text.padding import IGNORE
from tdahub.errors import ExplainerError
from tdahub.explainers.network import Network, count_rows, require_finite, rows_of
from tdahub.explainers.rows import (
    Text,
    TextRows,
    are_answers,
    real_tokens,
    sizes,
    spans,
    text_rows,
    tidy,
)
from tdahub.models.calling import logits_of
from tdahub.models.generation import answer_logits
from tdahub.training.frozen import FrozenLayers


class _Enough(Exception):
    """Ends a forward pass early."""


class TextNetwork(Network):
    """Gives each row what it would get alone and unpadded.

    For generation its inputs hold the targets too, under ``labels``, and its logits are those of
    the answers' tokens, ``[A, V]``.
    """

    rows: TextRows

    def __init__(self, model: nn.Module, rows: TextRows) -> None:
        self.generates, self._plain = rows.generates, rows.source
        self._frozen_digest: list[int] = []
        configs = (getattr(module, "config", None) for module in model.modules())
        self._config = next((config for config in configs if config is not None), None)
        super().__init__(model, rows)

    @cached_property
    def _frozen(self) -> FrozenLayers:
        return FrozenLayers(self.model, self._plain)

    def frozen_bytes(self) -> int:
        """Return the size of what `run_frozen_layers` keeps, or 0 if it does not apply."""
        if self.dtype != torch.float32 or not isinstance(self._plain, TextExamples):
            return 0
        few = self._plain.subset(self.rows.order[:2])
        if (kept := self._frozen.run_once(few)) is few:
            return 0
        return max(x[0].nbytes for x in kept[0][0].values()) * int(self.rows.sizes[:, 0].sum())

    def run_frozen_layers(self) -> None:
        """Put the frozen layers' outputs in `rows`, anew if a checkpoint has changed them."""
        fixed = (
            x for x in chain(self.model.parameters(), self.model.buffers()) if not x.requires_grad
        )
        # A checksum is enough to notice a change, and far quicker than a hash.
        digest = [zlib.crc32(x.cpu().contiguous().numpy().data) for x in fixed]
        if digest != self._frozen_digest:
            self.rows.source = self._plain  # frees the old outputs first
            self.rows.source = self._frozen.run_once(self._plain, same_bits=False)
            self._frozen_digest = digest

    def _sample(self, dataset: TextRows) -> tuple[Inputs, Tensor]:
        usable = dataset.sizes[:, int(self.generates)].nonzero()[:, 0]
        if not len(usable):
            raise ExplainerError("Every training target is −100, so no example has a loss.")
        # The longest row runs last, which would be late to find that it does not fit.
        self.prepare(dataset.take(torch.tensor([len(dataset) - 1]))[0])
        # Short rows keep the checks cheap, and the last is longer, so that some are padded.
        lengths = dataset.sizes[usable, 0]
        first = len(usable) // 8
        longer = min(int((lengths <= lengths[first]).sum()), len(usable) - 1)
        inputs, targets = dataset.take(usable[[0, first, longer]])
        return self.batch(inputs, targets), targets

    def batch(self, inputs: Any, targets: Tensor | None) -> Text:
        inputs, targets = tidy(inputs, targets)
        return inputs | {"labels": targets} if self.generates else inputs

    def queries(self, inputs: Any, targets: Tensor | None) -> tuple[Text, Tensor, Tensor]:
        inputs, targets = tidy(inputs, targets)
        if self.generates != are_answers(targets):
            wanted = "integers [B, T], −100 outside the answer" if self.generates else "not tokens"
            raise ExplainerError(f"Like the training set's, the targets must be {wanted}.")
        found = sizes(inputs, targets)
        if len(empty := (found[:, int(self.generates)] == 0).nonzero()):
            lacking = "answer after its first token" if self.generates else "tokens"
            raise ExplainerError(f"Query {int(empty[0])} has no {lacking}, so nothing to measure.")
        order = found[:, 0].argsort(stable=True)
        return {name: x[order] for name, x in inputs.items()}, targets[order], order.argsort()

    def restored(self, scores: Tensor, places: Tensor | None = None) -> Tensor:
        return (scores if places is None else scores[places])[..., self.rows.places]

    def batches(self, most: int, inputs: Inputs | None = None) -> list[slice]:
        found = self.rows.sizes if inputs is None else sizes(*tidy(inputs, None))
        return spans(found, (0, 1, 0), self.pass_tokens, most)

    @property
    def pass_tokens(self) -> int:
        # On a CPU, larger passes are no quicker, and pad more.
        return 2**10 if self.device.type == "cpu" else 2**14

    def row(self, inputs: Any, index: int) -> Inputs:
        row: Any = rows_of(inputs, slice(index, index + 1))
        return self.batch(row, row.get("labels"))

    def prepare(self, inputs: Inputs) -> Any:
        prepared: Any = super().prepare(inputs)
        ids, real = prepared["input_ids"], real_tokens(prepared)
        # A decoder's classifier finds the last token by the padding's id, not by the mask.
        pad = getattr(self._config, "pad_token_id", None)
        ids.masked_fill_(~real, pad if isinstance(pad, int) and pad >= 0 else 0)
        for name, known, what in (
            ("vocab_size", int(ids.max()) + 1, "A token's id needs a vocabulary of"),
            ("max_position_embeddings", ids.shape[1], "A text has a length of"),
        ):
            if known > (getattr(self._config, name, None) or known):
                raise ExplainerError(
                    f"{what} {known:,} tokens, but the model's {name} is "
                    f"{getattr(self._config, name):,}. Use its own tokenizer, with truncation."
                )
        return prepared

    def _outputs(self, inputs: Inputs) -> Tensor:
        if not self._frozen_digest:
            return self._own_outputs(inputs)
        with self._frozen.skipped(self.prepare(inputs)) as own:
            return self._own_outputs(own)

    def _own_outputs(self, inputs: Inputs) -> Tensor:
        if self.generates:
            prepared = self.prepare(inputs)
            return answer_logits(self.model, prepared, prepared.pop("labels"))
        outputs = super()._outputs(inputs)
        if outputs.ndim > 2:
            raise ExplainerError(
                f"Expected logits [{len(outputs)}, C], but the model returned "
                f"{list(outputs.shape)}. A causal language model needs integer targets [B, T]."
            )
        return outputs

    def _try_sample(self) -> None:
        try:
            super()._try_sample()
        except (ValueError, IndexError) as error:
            raise ExplainerError(
                f"The model fails on a batch of training examples: {error} A classifier needs "
                "targets [B] and, if it is a decoder, config.pad_token_id; a causal language model "
                "needs targets [B, T]."
            ) from error
        if self.generates:
            self._require_causal()

    @torch.no_grad()
    def _require_causal(self) -> None:
        row: Any = self.row(self.sample, 2)
        before = self.logits(row)
        row["input_ids"] = ids = row["input_ids"].clone()
        ids[0, -1] = ids[0, -1] == 0
        if (self.logits(row) - before).abs().max() > 1e-5 * before.abs().max():
            raise ExplainerError(
                "Targets [B, T] are for generation, but this model's predictions see the tokens "
                "that follow. Use a causal language model, or a classifier with targets [B]."
            )

    def activations(
        self, inputs: Any, modules: Sequence[nn.Module], *, entering: bool = False
    ) -> tuple[Tensor, Tensor]:
        """Return ``[B, D]``, each a mean over the row's tokens, and a classifier's logits.

        What enters the head is taken only at the positions whose logits count.
        """
        seen: dict[nn.Module, Tensor] = {}
        prepared, logits = self.prepare(inputs), torch.empty(0)
        labels, counted = prepared.pop("labels", None), real_tokens(prepared)

        def record(module: nn.Module, args: Any, output: Any = None) -> None:
            value = args if entering else output
            seen[module] = (value if isinstance(value, Tensor) else value[0]).clone()
            if self.generates and len(seen) == len(set(modules)):
                raise _Enough

        hooks = [
            module.register_forward_pre_hook(record)
            if entering
            else module.register_forward_hook(record)
            for module in modules
        ]
        try:
            with torch.no_grad(), suppress(_Enough):
                logits = logits_of(self.model, prepared)
        finally:
            for hook in hooks:
                hook.remove()
        self._require_rows(seen, modules, count_rows(prepared))
        if entering and self.generates:
            counted = nn.functional.pad(labels[:, 1:] != IGNORE, (0, 1))
        elif entering and seen[modules[0]].ndim == 3:
            # A decoder's classifier runs on every token, and returns one token's logits.
            with torch.no_grad():
                returned = torch.isclose(modules[0](seen[modules[0]]), logits[:, None]).all(2)
            counted = torch.where((returned & counted).any(1, True), returned & counted, counted)
        features = torch.cat([_pooled(seen[module], counted) for module in modules], 1)
        require_finite(features)
        return features, logits


def _pooled(values: Tensor, counted: Tensor) -> Tensor:
    if values.ndim < 3 or values.shape[:2] != counted.shape:
        return values[..., None].flatten(1)
    total = values.flatten(2).masked_fill(~counted[..., None], 0).sum(1)
    return total / counted.sum(1, keepdim=True).clamp_min(1)


def network_for(model: nn.Module, dataset: Any) -> Network:
    rows = text_rows(model, dataset)
    return Network(model, dataset) if rows is None else TextNetwork(model, rows)
