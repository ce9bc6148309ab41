"""Small problems for the tests of training."""

from typing import NamedTuple

import pytest
import torch

from tdahub.config.training import Training
from tdahub.data.examples import Examples
from tdahub.models.architectures import MLP
from tdahub.training.retraining import Retraining
from tdahub.training.scheduler import Scheduler
from tdahub.training.subsets import Subsets
from tdahub.training.workers import Workers

MLP_ARGS = {"in_features": 16, "hidden": [8], "num_outputs": 3, "dropout": 0.2}
DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")),
]


def examples(rows=40, shape=(1, 4, 4), seed=0):
    """Three classes, each brighter than the last."""
    labels = torch.arange(rows) % 3
    noise = torch.randn(rows, *shape, generator=torch.Generator().manual_seed(seed))
    return Examples(noise + (labels - 1).view(-1, *[1] * len(shape)), labels)


def recipe(**changes):
    return Training(**{"epochs": 2, "batch_size": 8, "lr": 0.01} | changes)


class Plan(NamedTuple):
    retraining: Retraining
    runs: list

    def missing(self):
        return len(Scheduler(self.retraining, Workers()).missing(self.runs))


def plan(root, count=6, seeds=2, *, factory=MLP, args=MLP_ARGS, keep=False, **changes):
    retraining = Retraining(
        factory, args, recipe(**changes), examples(), examples(9, seed=1), torch.device("cpu")
    )
    return Plan(retraining, Subsets(40, 20, count, seeds, 0, "subset", keep).runs(root, True))


def logits(plan, workers=1, ray=None):
    outcomes = Scheduler(plan.retraining, Workers(workers, ray)).outcomes(plan.runs)
    return torch.stack([outcome.outputs for outcome in outcomes])


def weights(model):
    return torch.cat([weight.detach().cpu().flatten() for weight in model.parameters()])
