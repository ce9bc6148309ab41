"""An explainer's twin of a model of text."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import cached_property
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from tdahub.data.batches import Inputs
from tdahub.data.text.examples import TextExamples
from tdahub.data.text.padding import IGNORE, config_of, length_classes
from tdahub.errors import ExplainerError
from tdahub.gradients.budget import count
from tdahub.gradients.drawn import DrawnNetwork
from tdahub.gradients.network import (
    Network,
    as_explainer_error,
    require_called,
    require_finite,
    rows_of,
)
from tdahub.gradients.plain_run import plain_run
from tdahub.gradients.text_rows import (
    Form,
    Text,
    TextRows,
    are_answers,
    real_tokens,
    sizes,
    spans,
    text_rows,
    tidy,
)
from tdahub.gradients.twin import checksums
from tdahub.models.calling import logits_of
from tdahub.models.generation import answer_logits, with_decoder_inputs
from tdahub.objectives.drawing import Drawing
from tdahub.objectives.resolving import ObjectiveLike, resolve_objective
from tdahub.training.frozen import FrozenLayers

_LACKING = {Form.ROW: "tokens", Form.ANSWERS: "answer after its first token"}
_SAMPLE_LENGTHS = (4, 4, 8)


class TextNetwork(Network):
    """Gives each row what it would get alone and unpadded.

    For generation and tagging, its inputs hold the targets too, as `Form.labels` has them, and its
    logits are those of the ``A`` tokens that are predicted, ``[A, V]``.
    """

    rows: TextRows
    copies_embeddings, has_equal_rows, _pads_left = True, False, False

    def __init__(self, model: nn.Module, rows: TextRows, **options: Any) -> None:
        self.form, self._plain = rows.form, rows.source
        self.order, self.row_sizes = rows.order, rows.sizes
        self.by_token = rows.form is not Form.ROW
        self.generates = rows.form in (Form.ANSWERS, Form.DECODED)
        self._frozen_digest: list[int] = []
        self._config = config_of(model)
        super().__init__(model, rows, **options)
        head = getattr(self.model, "get_output_embeddings", lambda: None)()
        self.head = getattr(head, "weight", None)

    @cached_property
    def _frozen(self) -> FrozenLayers:
        return FrozenLayers(self.model, self._plain)

    def frozen_bytes(self) -> int:
        plain = self.dtype == torch.float32 and not (self.is_narrow or self._pads_left)
        if not plain or self.form is Form.DECODED or not isinstance(self._plain, TextExamples):
            return 0
        few = self._plain.subset(self.order[:2])
        if (kept := self._frozen.run_once(few)) is few:
            return 0
        return max(x[0].nbytes for x in kept[0][0].values()) * int(self.row_sizes[:, 0].sum())

    def run_frozen_layers(self) -> None:
        if not self._frozen_digest:
            with self.running():
                self.rows.source = self._frozen.run_once(self._plain, same_bits=False)
            self._frozen_digest = self._digest()

    def load(self, checkpoint: Any, load: Any) -> Any:
        returned = super().load(checkpoint, load)
        if self._frozen_digest and self._frozen_digest != self._digest():
            self.rows.source, self._frozen_digest = self._plain, []
        return returned

    def _digest(self) -> list[int]:
        tensors = chain(self.model.parameters(), self.model.buffers())
        return checksums(tensor for tensor in tensors if not tensor.requires_grad)

    def _sample(self, dataset: TextRows) -> tuple[Inputs, Tensor]:
        usable = dataset.sizes[:, int(self.by_token)].nonzero()[:, 0]
        if not len(usable):
            raise ExplainerError("Every training target is −100, so no example has a loss.")
        # The longest row runs last, which would be late to find that it does not fit.
        self.prepare(dataset.take(torch.tensor([len(dataset) - 1]))[0])
        # Short rows keep the checks cheap, and the last is longer, so that some are padded.
        classes = length_classes(dataset.sizes[usable, 0], self.model)
        usable = usable[classes == classes[0]]
        lengths = dataset.sizes[usable, 0]
        first = len(usable) // 8
        longer = min(int((lengths <= lengths[first]).sum()), len(usable) - 1)
        inputs, targets = dataset.take(usable[[0, first, longer]])
        only_tokens = all(x.shape == targets.shape for x in inputs.values())
        if self.form is Form.ANSWERS and only_tokens and lengths[0] > _SAMPLE_LENGTHS[-1]:
            # The start of a text is a text to a causal model.
            real = torch.arange(targets.shape[1]) < torch.tensor(_SAMPLE_LENGTHS)[:, None]
            inputs["attention_mask"] = real.to(targets)
            targets = inputs["input_ids"].masked_fill(~real.to(targets.device), IGNORE)
            inputs, targets = tidy(inputs, targets, self.form)
        return self.labelled(inputs, targets)[0], targets

    def labelled(self, inputs: Any, targets: Any) -> tuple[Text, Any]:
        if self.by_token:
            inputs, targets = tidy(inputs, targets, self.form)
            labels = self.form.labels(targets)
            return inputs | {"labels": labels}, labels.to(self.device)
        inputs = tidy(inputs, targets)[0]
        return _left_padded(inputs) if self._pads_left else inputs, targets

    def queries(self, inputs: Any, targets: Tensor | None) -> tuple[Text, Tensor, Tensor]:
        self.require_unchanged()
        inputs, targets = tidy(inputs, targets, self.form)
        if are_answers(targets) and self.sample_targets.ndim == 1:
            raise ExplainerError(f"Like the training set's, the targets must be {self.form.value}.")
        found = sizes(inputs, targets, self.form)
        if len(empty := (found[:, int(self.by_token)] == 0).nonzero()):
            lacking = _LACKING.get(self.form, "tokens to predict")
            raise ExplainerError(f"Query {int(empty[0])} has no {lacking}, so nothing to measure.")
        order = found[:, 0].argsort(stable=True)
        return {name: x[order] for name, x in inputs.items()}, targets[order], order

    def restored(self, scores: Tensor, queries: Tensor | None = None) -> Tensor:
        return (scores if queries is None else scores[queries.argsort()])[..., self.order.argsort()]

    @property
    def sample_tokens(self) -> int:
        sample: Any = self.sample
        decoded = sample["labels"][:, 1:].numel() if self.form is Form.DECODED else 0
        return sample["input_ids"].numel() + decoded

    def sizes(self, inputs: Inputs, targets: Any) -> Tensor:
        return sizes(inputs, targets, Form.ROW if targets is None else self.form)

    def outputs(self, inputs: Any) -> tuple[int, ...]:
        if not self.by_token:
            return super().outputs(inputs)
        return tuple((inputs["labels"][:, 1:] != IGNORE).sum(1).tolist())

    def embedding_copies(self, inputs: Any) -> int:
        return inputs["input_ids"].shape[:-1].numel() if self.copies_embeddings else 1

    def keeps_factors(self, positions: int, height: int, width: int) -> bool:
        """Not for a matrix, like an adapter's, of under half the size of a usual text's factors."""
        return positions == 1 or 2 * height * width > self.rows.mean_length * (height + width)

    def counted_positions(
        self, inputs: Inputs, output_gradients: Sequence[Tensor], every: bool
    ) -> Sequence[Tensor | None]:
        """Drop the positions without a gradient or, for `every` position, just the padding.

        In a model's last block, only those whose logits count have a gradient.
        """
        real, masks = real_tokens(inputs).flatten(1).to(self.device), []
        for grad in output_gradients:
            mask = (grad.amax(2) != 0) | (grad.amin(2) != 0)
            if every and self.form is not Form.DECODED and real.shape == mask.shape:
                mask |= real
            elif every:
                # The mask may be of other positions than this layer's, so the gradient shows the
                # padding. But if the first token attends to itself alone, its query's gradient
                # cancels, and rounding would decide whether it counts.
                mask[:, 0] |= real[:, 0]
            masks.append(mask)
        return torch.cat(masks, 1).cpu().split([x.shape[1] for x in masks], 1) if masks else []

    def pass_tokens(self, input_bytes: int) -> float:
        # On a CPU, larger passes are no quicker, and pad more.
        return 2**10 if self.device.type == "cpu" else 2**14

    def cut(self, sizes: Tensor, costs: Tensor, limit: float, most: int) -> list[slice]:
        lengths = sizes[:, 0]
        classes = length_classes(lengths, self.model)
        return spans(lengths, costs, limit, most, self._pass_padding, classes)

    @cached_property
    def _pass_padding(self) -> float:
        """The tokens of padding that cost as much as one more pass would."""
        size = sum(parameter.numel() for parameter in self.model.parameters())
        # Reading the weights takes as long as about 24 tokens, and Python takes a fixed time.
        return 24 + 2**28 / max(size, 1) if self.device.type == "cpu" else torch.inf

    def row(self, inputs: Any, index: int) -> Inputs:
        row: Any = rows_of(inputs, slice(index, index + 1))
        targets = self.form.targets(row["labels"]) if self.by_token else None
        return self.labelled(row, targets)[0]

    def prepare(self, inputs: Inputs) -> Any:
        prepared: Any = super().prepare(inputs)
        ids, real = prepared["input_ids"], real_tokens(prepared)
        # A decoder's classifier finds the last token by the padding's id, not by the mask.
        pad = getattr(self._config, "pad_token_id", None)
        ids.masked_fill_(~real, pad if isinstance(pad, int) and pad >= 0 else 0)
        for name, known, what in (
            ("vocab_size", int(ids.max()) + 1, "A token's id needs a vocabulary of"),
            ("max_position_embeddings", ids.shape[-1], "A text has a length of"),
        ):
            if 0 < (getattr(self._config, name, None) or 0) < known:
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
        if self.by_token:
            prepared = self.prepare(inputs)
            labels = prepared.pop("labels")
            if self.generates:
                return answer_logits(self.model, prepared, labels)
            # Counted from the end, since prompt tuning puts tokens of its own first.
            return logits_of(self.model, prepared)[:, 1 - labels.shape[1] :][
                labels[:, 1:] != IGNORE
            ]
        outputs = super()._outputs(inputs)
        if outputs.ndim > 2:
            raise ExplainerError(
                f"Expected logits [{len(outputs)}, C], but the model returned "
                f"{list(outputs.shape)}. A causal language model needs integer targets [B, T]."
            )
        return outputs

    def _try_sample(self, original: nn.Module) -> None:
        try:
            super()._try_sample(original)
        except (ValueError, IndexError) as error:
            raise ExplainerError(
                f"The model fails on a batch of training examples: {error} A classifier needs "
                "targets [B] and, if it is a decoder, config.pad_token_id; a causal language model "
                "needs targets [B, T]."
            ) from error

    def _matches(self, alone: Tensor) -> bool:
        if self.form is Form.ANSWERS and super()._matches(alone):
            self._require_causal(alone)
        if not (self.by_token or super()._matches(alone)):
            # A model that reads the last position, as XLNet does, wants its padding on the left.
            self._pads_left = True
            self.sample = self.labelled(self.sample, None)[0]
            self.sample_outputs = self._run_model(self.sample)
        return super()._matches(alone)

    def _require_causal(self, alone: Tensor) -> None:
        row: Any = self.row(self.sample, 2)
        before = alone[-int((row["labels"][:, 1:] != IGNORE).sum()) :]
        row["input_ids"] = ids = row["input_ids"].clone()
        ids[0, -1] = ids[0, -1] == 0
        if (self.logits(row) - before).abs().max() > 1e-5 * before.abs().max():
            raise ExplainerError(
                "Targets [B, T] are for generation, but this model's predictions see the tokens "
                "that follow. Use a causal language model or a classifier with targets [B], or "
                "name the objective=, such as 'tagging'."
            )

    def activations(
        self, inputs: Any, modules: Sequence[nn.Module], *, entering: bool = False
    ) -> tuple[Tensor, Tensor]:
        with self.running(), self.autocast():
            found, logits = _features(
                self.model, self.prepare(inputs), self.form, modules, entering
            )
        return found, self.widened(logits)


class _Enough(Exception):
    """Ends a forward pass early."""


@torch.no_grad()
def _features(
    model: nn.Module, inputs: Text, form: Form, modules: Sequence[nn.Module], entering: bool
) -> tuple[Tensor, Tensor]:
    """Return ``[B, D]``, each a mean over the row's tokens, and a classifier's logits.

    What enters the head is taken only at the positions whose logits count.
    """
    seen: dict[nn.Module, Tensor] = {}
    size, logits = len(inputs["input_ids"]), torch.empty(0)
    real = real_tokens(inputs).flatten(0, -2)
    masks = dict.fromkeys(modules, real)
    called: Any = inputs
    if form is not Form.ROW:
        labels = inputs.pop("labels")
        counted = labels[:, 1:] != IGNORE
        if form is Form.ANSWERS:
            counted = nn.functional.pad(counted, (0, 1))
        if entering:
            masks = dict.fromkeys(modules, counted)
        elif form is Form.DECODED:
            encoder = {m for n, m in model.named_modules() if "encoder" in n.split(".")}
            masks |= dict.fromkeys(set(modules) - encoder, counted)
        if form is Form.DECODED:
            called = with_decoder_inputs(model, inputs, labels)

    def record(module: nn.Module, args: Any, output: Any = None) -> None:
        value = args if entering else output
        value = value if isinstance(value, Tensor) else value[0]
        # Prompt tuning puts tokens of its own first.
        seen[module] = (value[:, -masks[module].shape[1] :] if value.ndim == 3 else value).clone()
        if form is not Form.ROW and len(seen) == len(masks):
            raise _Enough

    with ExitStack() as hooks, plain_run(), suppress(_Enough):
        for module in masks:
            hook = module.register_forward_pre_hook if entering else module.register_forward_hook
            hooks.enter_context(hook(record))
        logits = logits_of(model, called)
    require_called(model, seen, modules, len(real))
    if entering and form is Form.ROW and seen[head := modules[0]].ndim == 3:
        # A decoder's classifier runs on every token, and returns one token's logits.
        returned = torch.isclose(head(seen[head]), logits[:, None]).all(2) & real
        masks[head] = torch.where(returned.any(1, True), returned, real)
    features = torch.cat([_pooled(seen[module], masks[module]) for module in modules], 1)
    require_finite(features)
    return features.unflatten(0, (size, -1)).mean(1), logits  # over the choices, if there are any


def _pooled(values: Tensor, counted: Tensor) -> Tensor:
    values = values.to(torch.promote_types(values.dtype, torch.float32))
    if values.ndim < 3 or values.shape[:2] != counted.shape:
        return values[..., None].flatten(1)
    total = values.flatten(2).masked_fill(~counted[..., None], 0).sum(1)
    return total / counted.sum(1, keepdim=True).clamp_min(1)


def _left_padded(inputs: Text) -> Text:
    real = real_tokens(inputs)
    order = real.byte().argsort(dim=-1, stable=True)
    return {k: x.gather(-1, order) if x.shape == real.shape else x for k, x in inputs.items()}


@as_explainer_error()
def network_for(
    model: nn.Module,
    dataset: Any,
    objective: ObjectiveLike | None = None,
    draws: int | None = None,
    **options: Any,
) -> Network:
    """Return the network for this kind of data. Only `objective` tells some targets apart."""
    chosen = None if objective is None else resolve_objective(objective)
    if isinstance(chosen, Drawing):
        chosen = chosen if draws is None else chosen.with_draws(count("draws", draws))
        return DrawnNetwork(model, dataset, chosen, **options)
    if draws is not None:
        raise ExplainerError("draws is for an objective that draws, such as 'diffusion'.")
    rows = text_rows(model, dataset, None if chosen is None else chosen.name)
    return (
        Network(model, dataset, **options) if rows is None else TextNetwork(model, rows, **options)
    )
