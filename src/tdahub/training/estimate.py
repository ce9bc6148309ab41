"""The time and disk that some runs will take, from a short trial of its real work."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch

from tdahub.data.text.examples import TextExamples
from tdahub.training.predict import predict
from tdahub.training.retraining import Job, Retraining, Run
from tdahub.training.scheduler import Scheduler

_TRIAL_SECONDS = 1.0
_TRIAL_QUERIES = 256
_TRIAL_TEXTS = 256


@dataclass(frozen=True)
class Estimate:
    """`seconds` are on the clock, with `workers` as fast as the trial was alone."""

    models: int
    cached_models: int
    workers: int
    seconds: float
    bundle_bytes: int
    cache_bytes: int


def estimate(scheduler: Scheduler, runs: Sequence[Run], *, main: bool = True) -> Estimate:
    """Estimate those of `runs` that are not cached and, for a build, the `main` model."""
    retraining, missing = scheduler.retraining, scheduler.missing(runs)
    assert retraining.recipe
    left, workers = scheduler.jobs(missing), len(scheduler.workers.on(retraining.device))
    model = retraining.fresh_model(0, private=True).to(retraining.device)
    rows = torch.arange(min(_TRIAL_QUERIES, len(retraining.queries)))
    sample = retraining.queries.subset(rows)
    outputs = partial(predict, model, sample, retraining.objective)
    width = outputs()[0].numel()
    predicting = _timed(outputs) * len(retraining.queries) / len(sample)

    # Frozen layers run once, on every row, whatever is trained.
    trial, once = retraining, 0.0
    if isinstance(retraining.train, TextExamples):
        first = torch.arange(min(_TRIAL_TEXTS, len(retraining.train)))
        started = time.perf_counter()
        trial = replace(retraining.on(sample), train=retraining.train.subset(first))
        trial = trial.with_frozen_layers_run()
        once = (time.perf_counter() - started) * len(retraining.train) / (len(first) + len(sample))
    rows, seconds = torch.ones(len(retraining.train), dtype=torch.bool), 0.0
    if main:
        seconds = once + _training_seconds(trial, (Run(rows, 0),)) + predicting
    if left:
        # Of one size, but for selection, whose sizes the middle one stands for.
        job = _training_seconds(trial, left[len(left) // 2]) + len(left[0]) * predicting
        seconds += once + job * math.ceil(len(left) / workers)

    weights = sum(tensor.nbytes for tensor in model.state_dict().values())

    def stored(run: Run) -> int:
        numbers = width if run.keep_logits else len(retraining.objective.measurements) + 1
        return 4 * numbers * len(retraining.queries) + run.keep_weights * weights

    return Estimate(
        models=len(runs),
        cached_models=len(runs) - len(missing),
        workers=workers,
        seconds=seconds,
        bundle_bytes=retraining.recipe.num_checkpoints * weights + sum(map(stored, runs)),
        cache_bytes=sum(map(stored, missing)),
    )


def _training_seconds(retraining: Retraining, like: Job) -> float:
    """Return how long a job `like` this one takes, from ever longer trials."""
    size = len(like[0].mask) if like[0].fixed else int(like[0].mask.sum())
    recipe, most = retraining.recipe, min(size, len(retraining.train))
    assert recipe

    def trial(rows: int, epochs: int) -> float:
        # The time is that of any rate, and this one cannot diverge and stop early.
        short, mask = (
            retraining.shortened(rows, epochs, lr=1e-6),
            torch.ones(rows, dtype=torch.bool),
        )
        return _timed(lambda: short.run(tuple(replace(run, mask=mask) for run in like)))

    total, seen = size * recipe.epochs, min(recipe.batch_size, most)
    trial(seen, 1)  # The first pays for imports and for the choice of kernels.
    first, start = trial(seen, 1), seen
    seconds = first
    while seen < most * recipe.epochs and (seen == start or seconds - first < _TRIAL_SECONDS):
        rows = min(3 * seen, most)
        epochs = min(3 * seen // rows, recipe.epochs)
        seen, seconds = rows * epochs, trial(rows, epochs)
    return seconds + max(seconds - first, 0) * (total - seen) / max(seen - start, 1)


def _timed(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started
