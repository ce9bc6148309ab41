"""A model's outputs on a whole data set."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from tdahub.data.batches import Inputs, to_device
from tdahub.data.examples import Examples
from tdahub.data.text.examples import TextExamples
from tdahub.errors import ConfigError
from tdahub.models.generation import answer_logits, answer_tokens, summed_log_probs
from tdahub.models.measurement import logits_of
from tdahub.training.frozen import FrozenLayers
from tdahub.training.repeatable import repeatable

_BATCH_SIZE = 256
# Tokens that a text model takes at once. Few, so that little is padding and a vocabulary fits.
_TOKENS = {"cpu": 384, "cuda": 8192}

_Output = Callable[[nn.Module, Inputs, Tensor], Tensor]


def predict(model: nn.Module, data: Examples) -> Tensor:
    """Return logits ``[N, C]`` on the CPU; for generation, the answers' log-probability ``[N, 1]``.

    The model runs where it is, and is left in eval mode.
    """
    if data.generates:
        return answers(model, data)[:, :1].contiguous()
    return _over_rows(model, data, _logits)


def answers(model: nn.Module, data: Examples) -> Tensor:
    """Return ``[N, 2]``: each answer's log-probability, and how many tokens greedy misses."""
    return _over_rows(model, data, _answer)


def correct(model: nn.Module, data: Examples) -> Tensor:
    """Return ``[N]``: whether the likeliest class, or greedy decoding, gives the target."""
    if data.generates:
        return answers(model, data)[:, 1] == 0
    return predict(model, data).argmax(1) == data.labels


def accuracy(model: nn.Module, data: Examples) -> float:
    return correct(model, data).double().mean().item()


def like_lengths(data: TextExamples, rows: Tensor, device: torch.device) -> list[Tensor]:
    return data.by_length(rows, _TOKENS.get(device.type, _TOKENS["cpu"]))


def _over_rows(model: nn.Module, data: Examples, output: _Output) -> Tensor:
    device, rows = next(model.parameters()).device, torch.arange(len(data))
    is_text = isinstance(data, TextExamples)
    groups = like_lengths(data, rows, device) if is_text else rows.split(_BATCH_SIZE)  # type: ignore[arg-type]
    model.eval()
    blocks = []
    with repeatable(device), torch.no_grad():
        frozen = FrozenLayers(model, data)
        for group in groups:
            batch, targets = data.take(group)
            with frozen.skipped(to_device(batch, device)) as inputs:
                blocks.append(output(model, inputs, targets.to(device)).cpu())
    return torch.cat(blocks)[torch.cat(list(groups)).argsort()]


def _answer(model: nn.Module, inputs: Inputs, targets: Tensor) -> Tensor:
    logits, (rows, tokens) = answer_logits(model, inputs, targets), answer_tokens(targets)
    misses = rows[logits.argmax(1) != tokens].bincount(minlength=len(targets))
    return torch.stack([summed_log_probs(logits, targets), misses], 1)


def _logits(model: nn.Module, inputs: Inputs, targets: Tensor) -> Tensor:
    try:
        logits = logits_of(model, inputs)
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, ValueError, IndexError) as error:
        shape = (inputs if isinstance(inputs, Tensor) else inputs["input_ids"]).shape[1:]
        raise ConfigError(
            f"The model cannot read inputs of shape {list(shape)}: {error}. "
            "Make model.args and the data agree."
        ) from error
    if not isinstance(logits, Tensor) or logits.ndim != 2 or len(logits) != len(targets):
        received = list(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
        raise ConfigError(
            f"The model must return logits [{len(targets)}, classes], not {received}."
        )
    return logits
