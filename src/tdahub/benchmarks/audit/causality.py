"""Whether planted rows cause their queries' predictions, found by training without them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tdahub._randomness import permutation
from tdahub.benchmarks.core.loaded import LoadedBenchmark
from tdahub.benchmarks.core.queries import Queries
from tdahub.errors import ConfigError
from tdahub.metrics.intervals import paired_interval

_MOST_MODELS = 4


@dataclass(frozen=True)
class Effects:
    """How far each query has its target, ``[Q]``: as trained, and without two kinds of rows."""

    main: Tensor
    without_own: Tensor
    without_others: Tensor

    def figures(self) -> dict[str, float]:
        return {
            "effect": float(self.main.mean()),
            "effect_without_own_rows": float(self.without_own.mean()),
            "effect_without_other_rows": float(self.without_others.mean()),
        }

    @property
    def are_causal(self) -> bool:
        """Whether other rows leave half of the effect, and a query's own take half of the rest."""
        main, own, others = self.figures().values()
        gap = paired_interval(self.without_others.numpy(), self.without_own.numpy())
        return own <= others / 2 and others >= main / 2 and gap is not None and gap[0] > 0


def measure_effects(bench: LoadedBenchmark, queries: Queries, relevant: Tensor) -> Effects:
    """Train a few models, each without the `relevant` ``[Q, N]`` rows of a part of the queries.

    One of them lacks a query's own rows, and the others are its controls. Rows that no query
    needs make up the numbers, so that all lack as many. Queries with one truth are all one part,
    and their control lacks only such rows.
    """
    sets, own_set = relevant.unique(dim=0, return_inverse=True)
    models = min(max(len(sets), 2), _MOST_MODELS)
    part = own_set % models
    dropped = torch.stack([relevant[part == each].any(0) for each in range(models)])
    order = permutation(relevant.shape[1], bench.card.seed, "audit")
    spare, most = order[~relevant.any(0)[order]], int(dropped.sum(1).max())
    for rows in dropped:
        rows[spare[: most - int(rows.sum())]] = True
    if dropped.all(1).any():
        raise ConfigError("Without the relevant rows there is nothing to train on.")
    outputs = bench.retrained(~dropped, queries.ids.expand(models, -1), 1, False)[0]
    effects = torch.stack([_effect(bench, each, queries) for each in outputs])
    own = effects[part, torch.arange(len(queries))]
    main = _effect(bench, bench.truth["logits"][queries.ids], queries)
    return Effects(main, own, (effects.sum(0) - own) / (models - 1))


def _effect(bench: LoadedBenchmark, outputs: Tensor, queries: Queries) -> Tensor:
    """Return whether each target is predicted or, without classes, its probability."""
    objective = bench.objective
    if objective.labels == "classes":
        return (objective.classes(outputs) == queries.targets.flatten()).double()
    return objective.outcomes(outputs[None, None], queries.targets, "log_prob")[0, 0].double().exp()
