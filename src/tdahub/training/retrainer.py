"""Retraining on rows that are known only when someone asks, such as a method's top rows."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from tdahub.metrics.truth import Retrained
from tdahub.training.reproduction import require_replayable, require_reproduced
from tdahub.training.retraining import Retraining, Run
from tdahub.training.scheduler import Scheduler, shared_cache
from tdahub.training.workers import Workers

_PROBED_QUERIES = 16


class Retrainer:
    """Retrains a benchmark whose main run had `seed`, and gave `logits` under that `arithmetic`.

    A training that tdahub did not record itself must first be seen to give that model.
    """

    def __init__(
        self,
        retraining: Retraining,
        logits: Tensor,
        seed: int,
        workers: Workers,
        arithmetic: str | None = None,
    ) -> None:
        self.retraining, self._logits, self._seed = retraining, logits, seed
        self._arithmetic = arithmetic
        self.scheduler = self._checked_scheduler(workers)

    def _checked_scheduler(self, workers: Workers) -> Scheduler:
        if not (self.retraining.is_users or self.retraining.adopted):
            return Scheduler(self.retraining, workers)
        summary = require_reproduced(
            self.retraining, self._logits, self._seed, workers, self._arithmetic
        )
        # Cached models count only if the training that stored them behaved as this one does.
        return Scheduler(self.retraining, workers, probe=summary[:_PROBED_QUERIES].clone())

    @torch.inference_mode(False)
    def retrained(
        self,
        keep: Tensor,
        queries: Tensor,
        seeds: Sequence[int],
        fixed: bool,
        measurement: str,
        by_token: bool = False,
    ) -> Retrained:
        """Return ``[S, K, J]``: what the model on ``keep[k]`` makes of ``queries[k]``.

        `keep` marks training rows or, `by_token`, the terms of their losses.
        """
        if fixed:
            require_replayable(self.retraining)
        wanted = [Run(mask, seed, fixed, cache=shared_cache()) for seed in seeds for mask in keep]
        if by_token:
            rows = torch.ones(len(self.retraining.train), dtype=torch.bool)
            wanted = [replace(run, mask=rows, terms=run.mask) for run in wanted]
        queries = queries.repeat(len(seeds), 1)
        runs = _distinct(wanted, queries)
        if self.retraining.train_fn and self.scheduler.missing(runs):
            # It may read its settings from a file, which may have been edited since.
            self.scheduler = self._checked_scheduler(self.scheduler.workers)
        outcomes = zip(runs, self.scheduler.outcomes(runs), strict=True)
        outputs = {run.digest: (run.query, outcome.outputs) for run, outcome in outcomes}
        summaries = []
        for run, ids in zip(wanted, queries, strict=True):
            only, summary = outputs[run.digest]
            summaries.append(summary[ids - (only or 0)])
        found = torch.stack(summaries).unflatten(0, (len(seeds), len(keep)))
        objective = self.retraining.objective
        measured = found[..., objective.measurements.index(measurement)]
        if objective.labels != "classes":
            return Retrained(measured)
        classes = found[..., -1].long()
        labels = self.retraining.queries.labels[queries].view_as(classes)
        return Retrained(measured, classes, classes == labels)


def _distinct(runs: Sequence[Run], queries: Tensor) -> list[Run]:
    """Return each model's run once. One that is wanted for a single query measures no other."""
    asked: dict[str, set[int]] = defaultdict(set)
    for run, ids in zip(runs, queries, strict=True):
        asked[run.digest] |= set(ids.unique()[:2].tolist())
    return [
        replace(run, query=min(asked[digest])) if len(asked[digest]) == 1 else run
        for digest, run in {run.digest: run for run in runs}.items()
    ]
