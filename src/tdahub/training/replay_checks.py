"""How well a fixed run repeats, and how smoothly it answers to its rows' weights."""

import torch
from torch import Tensor

from tdahub._randomness import permutation
from tdahub.training.on_demand import require_converged, train_each
from tdahub.training.plan import Workers
from tdahub.training.retraining import Job, Outcome, Retraining

_STEP = 0.1


def replay_checks(retraining: Retraining, seed: int, workers: Workers) -> tuple[Tensor, float]:
    """Return the outputs of the fixed run on all rows, and its `metasmoothness`."""
    rows = len(retraining.train)
    signs = 1 - 2 * (permutation(rows, seed, "metasmoothness") % 2)
    jobs = [Job(1 + n * _STEP * signs[None], (seed,), True, True) for n in range(3)]
    outcomes: dict[Job, Outcome] = {}
    train_each(retraining.with_frozen_layers_run(), jobs, outcomes.__setitem__, workers)
    names = [n for n, w in retraining.fresh_model(seed).named_parameters() if w.requires_grad]
    weights = (require_converged(job, outcomes[job]).weights[0] for job in jobs)
    vectors = (torch.cat([each[name].flatten() for name in names]).double() for each in weights)
    return outcomes[jobs[0]].logits[0], metasmoothness(*vectors)


def metasmoothness(first: Tensor, second: Tensor, third: Tensor) -> float:
    """Return the share of parameters that move the same way twice, each counted by its movement.

    The arguments ``[P]`` are trained at the row weights 1, 1 + hv and 1 + 2hv.
    """
    moved, same_way = (third - first).abs(), (second - first) * (third - second) > 0
    return float(moved[same_way].sum() / moved.sum()) if moved.any() else 1.0
