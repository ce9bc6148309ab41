"""An in-context benchmark's evaluator, and its score for every query under every prompt."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tdahub._progress import notice, progress
from tdahub.config.card import LOCAL_PREFIX, Card
from tdahub.errors import CacheError, ConfigError
from tdahub.evaluators.base import BatchEvaluator, Case, ModelEvaluator, announce, scores
from tdahub.evaluators.generative import GenerativeEvaluator
from tdahub.evaluators.generative_model import GenerativeModel
from tdahub.evaluators.in_context import Prompts, measured
from tdahub.models.pretrained import PretrainedSource
from tdahub.store.code_hash import hash_arguments
from tdahub.store.manifest import hash_json

_PROBES = 6
_ROUNDING = 1e-5
# The build deletes files of this name once the bundle is in its place.
_JOURNAL = ".outcomes.part"
_SLACK = 0.02  # of the standard deviation of the finished scores


def as_evaluator(given: Any) -> ModelEvaluator:
    if isinstance(given, GenerativeModel):
        return GenerativeEvaluator(given)
    if not callable(given) or isinstance(given, type) or hasattr(given, "generate"):
        raise ConfigError(
            "evaluator must be a callable (prompt, expected_outputs) -> float, such as "
            f"GenerativeEvaluator(model, tokenizer), not a {type(given).__name__}."
        )
    return given


def names_a_model(card: Card) -> bool:
    """Return whether the card says where a language model is to be had."""
    stored = str(card.model.args.get("pretrained")).startswith(LOCAL_PREFIX)
    return card.model.head == "causal_lm" and not stored


def card_evaluator(card: Card, device: torch.device, *, offline: bool = False) -> ModelEvaluator:
    with torch.inference_mode(False), torch.random.fork_rng(devices=[]):
        source = PretrainedSource.of(card.model, offline=offline)
        return GenerativeEvaluator(source.start().model.to(device), source.transformer.tokenizer)


def identity(evaluator: ModelEvaluator) -> str:
    """Hash what decides the scores: a local model's weights, a server and model, or code."""
    if isinstance(evaluator, BatchEvaluator):
        return hash_json(evaluator._identity())
    try:
        return hash_arguments({"evaluator": evaluator})
    except CacheError:
        raise CacheError(
            "This evaluator holds state that cannot be read, so the explanation cache could not "
            "tell it from another. Give a GenerativeEvaluator itself or a plain function, or run "
            "without the cache."
        ) from None


def disagreement(
    evaluator: ModelEvaluator,
    cases: Sequence[Case],
    known: Tensor,
    slack: Tensor,
    measurement: str = "score",
) -> str | None:
    """Say how `evaluator` departs from the `known` scores by more than `slack`, as measured.

    The slack must come from how much scores vary. A share of their size may be all of that.
    """

    def asked() -> Tensor:
        return torch.tensor(list(scores(evaluator, cases)), dtype=torch.float64)

    def differing(first: Tensor, second: Tensor) -> Tensor:
        first, second = measured(first, measurement), measured(second, measurement)
        return (first - second).abs() > slack + _ROUNDING * second.abs()

    now = asked()
    if not (faulty := differing(now, known)).any():
        return None
    if any(differing(asked(), now).any() for _ in range(2)):
        notice("The evaluator is random, so it cannot be checked against the earlier outcomes.")
        return None
    return f"it gives {now[faulty][0]:.6g} for a prompt that had {known[faulty][0]:.6g}"


def spread(count: int) -> list[int]:
    """Return up to `_PROBES` places, evenly spread over `count`."""
    return torch.linspace(0, count - 1, min(count, _PROBES)).round().long().tolist()


def all_scores(evaluator: ModelEvaluator, prompts: Prompts, folder: Path, scale: str) -> Tensor:
    """Return ``[M, Q]``, going on from an earlier attempt in `folder`. `scale` is a measurement."""
    table = _journalled(folder / _JOURNAL, prompts.shape)
    if len(done := (~table.isnan()).nonzero()):
        places = done[spread(len(done))]
        cases = [prompts.case(*place) for place in places.tolist()]
        slack = _SLACK * table[*done.T].std(correction=0)
        if fault := disagreement(evaluator, cases, table[*places.T], slack):
            raise ConfigError(
                f"This build was begun with another evaluator: {fault}. Give that one to go on, "
                f"or delete {folder} to start again."
            )
        notice(f"Resuming with {len(done):,} of {table.numel():,} outcomes")

    def remaining() -> Iterator[tuple[int, list[int], list[Case]]]:
        for row, values in enumerate(table):
            queries = values.isnan().nonzero()[:, 0].tolist()
            yield row, queries, prompts.cases(row, queries)

    announce(evaluator, (case for _, _, cases in remaining() for case in cases))
    with (
        (folder / _JOURNAL).open("a", buffering=1) as journal,
        progress("Prompting", table.numel() - len(done)) as advance,
    ):
        journal.write("\n")  # An earlier attempt may have stopped within a line.
        for row, queries, cases in remaining():
            for query, score in zip(queries, scores(evaluator, cases), strict=True):
                journal.write(json.dumps([row, query, score]) + "\n")
                table[row, query] = score
                advance(1)
            measured(table[row], scale)  # Scores that it cannot take stop the build early.
    return table


def _journalled(path: Path, shape: tuple[int, int]) -> Tensor:
    """Return the scores in a journal, and NaN for the rest."""
    table = torch.full(shape, torch.nan, dtype=torch.float64)
    with suppress(FileNotFoundError), path.open("rb") as lines:
        for line in lines:
            with suppress(ValueError, TypeError, IndexError):
                row, query, score = json.loads(line)
                table[row, query] = score
    return table
