"""What is measured on a language model: the log-probability of an answer.

A causal model's targets are ``[B, T]``, aligned with the inputs' tokens, and −100 outside the
answer. An encoder-decoder's inputs are the prompt alone, and its targets are the answer's tokens,
padded with −100, as transformers takes them. `after_start` gives those the causal form, in which
the output at each position predicts the next target.
"""

from typing import Any

import torch
from torch import Tensor, nn

from tdahub.data.batches import Inputs
from tdahub.data.text.padding import IGNORE, config_of
from tdahub.errors import DataError
from tdahub.models.calling import logits_of

# Logits that are turned into probabilities at once. On a CPU, they stay in its cache.
_CPU_LOGITS, _GPU_LOGITS = 2**18, 2**26


def is_encoder_decoder(model: nn.Module) -> bool:
    return getattr(config_of(model), "is_encoder_decoder", False)


def after_start(model: nn.Module, targets: Tensor) -> Tensor:
    """Return `targets` in the causal form. Targets that have it already stay as they are.

    An encoder-decoder's gain a first column of −100, which stands for its decoder's start token.
    """
    if not is_encoder_decoder(model) or (targets[:, 0] == IGNORE).all():
        return targets
    return nn.functional.pad(targets, (1, 0), value=IGNORE)


def with_decoder_inputs(model: nn.Module, inputs: Inputs, targets: Tensor) -> Inputs:
    """Return what the model is called with: for an encoder-decoder, the answer so far too."""
    if not is_encoder_decoder(model):
        return inputs
    inner: Any = next(module for module in model.modules() if getattr(module, "config", None))
    labels = after_start(model, targets)[:, 1:]
    if ((labels[:, :-1] == IGNORE) & (labels[:, 1:] != IGNORE)).any():
        raise DataError(
            "An encoder-decoder's targets are its answer alone, so −100 may only follow the last "
            "token. Pad them on the right."
        )
    if shift := getattr(inner, "prepare_decoder_input_ids_from_labels", None):
        read = shift(labels.contiguous())
    else:
        start = inner.config.decoder_start_token_id
        read = nn.functional.pad(labels[:, :-1].clamp_min(0), (1, 0), value=start)
    named = {"input_ids": inputs} if isinstance(inputs, Tensor) else inputs
    return {**named, "decoder_input_ids": read}


def answer_logits(model: nn.Module, inputs: Inputs, targets: Tensor) -> Tensor:
    """Return the logits ``[A, V]`` that predict the answers' ``A`` tokens, row after row.

    A transformers model runs its head, which is most of its memory, on those positions alone.
    """
    predicting = after_start(model, targets)[:, 1:] != IGNORE
    if is_encoder_decoder(model):
        inputs = with_decoder_inputs(model, inputs, targets)
    else:
        tokens = inputs if isinstance(inputs, Tensor) else inputs["input_ids"]
        if targets.shape != tokens.shape:
            raise DataError(
                f"Targets for generation must be {list(tokens.shape)}, like the tokens, with −100 "
                f"outside the answer, not {list(targets.shape)}."
            )
        predicting = nn.functional.pad(predicting, (0, 1))

    def at_answers(values: Tensor) -> Tensor:
        # Counted from the end, since prompt tuning puts tokens of its own first.
        return values[:, -predicting.shape[1] :][predicting]

    head = getattr(model, "get_output_embeddings", lambda: None)()
    if head is None:
        return at_answers(logits_of(model, inputs))
    selected = []

    def select(_: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        selected.append(True)
        return at_answers(args[0])[None], *args[1:]

    with head.register_forward_pre_hook(select, prepend=True):
        logits = logits_of(model, inputs)
    return logits.squeeze(0) if selected else at_answers(logits)


def answer_tokens(targets: Tensor) -> tuple[Tensor, Tensor]:
    """Return the row ``[A]`` and the token ``[A]`` that each of `answer_logits` predicts.

    Here and in `summed_log_probs`, `targets` have the causal form.
    """
    shifted = targets[:, 1:]
    answer = shifted != IGNORE
    return answer.nonzero()[:, 0], shifted[answer]


def summed_log_probs(logits: Tensor, targets: Tensor) -> Tensor:
    """Return ``[B]`` from the answers' `logits` ``[A, V]``."""
    return _by_position(_log_probs(logits, answer_tokens(targets)[1]), targets).sum(1)


def answer_log_probs(model: nn.Module, inputs: Inputs, targets: Tensor) -> Tensor:
    """Return ``[B]``: the summed log-probability of each row's answer."""
    return token_log_probs(model, inputs, targets).sum(1)


def token_log_probs(model: nn.Module, inputs: Inputs, targets: Tensor) -> Tensor:
    """Return the log-probability of each target that is predicted, or 0 outside the answer.

    A causal model predicts all but the first of `targets` ``[B, T]``, and an encoder-decoder all.
    """
    logits, targets = answer_logits(model, inputs, targets), after_start(model, targets)
    return _by_position(_LogProbs.apply(logits, answer_tokens(targets)[1]), targets)


def _by_position(values: Tensor, targets: Tensor) -> Tensor:
    answer = targets[:, 1:] != IGNORE
    return values.new_zeros(answer.shape).masked_scatter(answer, values)


def _log_probs(logits: Tensor, tokens: Tensor) -> Tensor:
    wide = torch.promote_types(logits.dtype, torch.float32)
    return -nn.functional.cross_entropy(logits.to(wide), tokens, reduction="none")


class _LogProbs(torch.autograd.Function):
    """`_log_probs` in pieces, for which autograd would fill three more tensors like the logits."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, tokens: Tensor) -> Tensor:
        ctx.save_for_backward(logits, tokens)
        ctx.rows = max(1, (_CPU_LOGITS if logits.is_cpu else _GPU_LOGITS) // logits.shape[1])
        return torch.cat(list(map(_log_probs, logits.split(ctx.rows), tokens.split(ctx.rows))))

    @staticmethod
    def backward(ctx: Any, grads: Tensor) -> tuple[Tensor, None]:
        logits, tokens = ctx.saved_tensors

        def of_logits(rows: slice) -> Tensor:
            found = logits[rows].softmax(1, dtype=grads.dtype) * -grads[rows, None]
            return found.scatter_add_(1, tokens[rows, None], grads[rows, None])

        if torch.is_grad_enabled():  # for a second derivative
            return of_logits(slice(None)), None
        whole = torch.empty_like(logits)
        for start in range(0, len(logits), ctx.rows):
            rows = slice(start, start + ctx.rows)
            whole[rows] = of_logits(rows)
        return whole, None
