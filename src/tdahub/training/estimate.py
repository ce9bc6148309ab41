"""The time and disk that a plan will take, from a short trial of its real work."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch

from tdahub.data.text.examples import TextExamples
from tdahub.training.plan import Plan, Workers
from tdahub.training.predict import predict
from tdahub.training.retraining import Job, Retraining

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


def estimate(plan: Plan, workers: int | None, *, main: bool = True) -> Estimate:
    """Estimate the jobs of `plan` that are not cached and, for a build, the `main` model."""
    retraining, jobs = plan.retraining, plan.jobs()
    assert retraining.recipe
    left, workers = plan.unfinished(jobs), Workers(workers).on(retraining.device)
    model = retraining.fresh_model(0).to(retraining.device)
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
        trial = replace(retraining, train=retraining.train.subset(first), queries=sample)
        trial = trial.with_frozen_layers_run()
        once = (time.perf_counter() - started) * len(retraining.train) / (len(first) + len(sample))
    rows, seconds = torch.ones(1, len(retraining.train), dtype=torch.bool), 0.0
    if main:
        seconds = once + _training_seconds(trial, Job(rows, (0,))) + predicting
    if left:
        # Of one size, but for selection, whose sizes the middle one stands for.
        job = _training_seconds(trial, left[len(left) // 2]) + len(left[0].seeds) * predicting
        seconds += once + job * math.ceil(len(left) / workers)

    weights = sum(tensor.nbytes for tensor in model.state_dict().values())
    logits = 4 * width * len(retraining.queries)

    def stored(job: Job) -> int:
        return logits + job.keep_weights * weights

    return Estimate(
        models=plan.models(jobs),
        cached_models=plan.models(jobs) - plan.models(left),
        workers=workers,
        seconds=seconds,
        bundle_bytes=retraining.recipe.num_checkpoints * weights
        + sum(plan.models([job]) * stored(job) for job in jobs),
        cache_bytes=sum(len(job.seeds) * stored(job) for job in left),
    )


def _training_seconds(retraining: Retraining, like: Job) -> float:
    """Return how long a job `like` this one takes, from ever longer trials."""
    size = like.masks.shape[1] if like.fixed else int(like.masks[0].sum())
    recipe, most = retraining.recipe, min(size, len(retraining.train))
    assert recipe
    query = retraining.queries.subset(torch.tensor([0]))

    def trial(rows: int, epochs: int) -> float:
        short = recipe.model_copy(
            update={
                "epochs": epochs,
                "num_checkpoints": 1,
                "scheduler": "constant",
                "scheduler_kwargs": {},
                # The time is that of any rate, and this one cannot diverge and stop early.
                "lr": 1e-6,
            }
        )
        some = retraining.train.subset(torch.arange(rows))
        job = replace(like, masks=torch.ones(len(like.seeds), rows, dtype=torch.bool))
        return _timed(lambda: replace(retraining, recipe=short, train=some, queries=query).run(job))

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
