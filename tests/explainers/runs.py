"""Small training runs in float64, with the trainer that a benchmark would give."""

import copy
from dataclasses import dataclass

import torch

from tdahub._randomness import seeded
from tdahub.config.training import Training
from tdahub.data.examples import Examples
from tdahub.models.architectures import MLP
from tdahub.objectives.resolving import resolve_objective
from tdahub.testing.problems import default_problem
from tdahub.training.retraining import Retraining
from tdahub.training.trainer import Trainer
from tdahub.training.workers import Workers

ROWS = 14


@dataclass
class Run:
    model: torch.nn.Module
    data: Examples
    trainer: Trainer
    objective: object

    def explainer(self, cls, **kwargs):
        return cls(self.model, self.data, trainer=self.trainer, objective=self.objective, **kwargs)

    def queries(self, count=3):
        return self.data.take(torch.arange(count))


def trained(run, row_weights):
    model = copy.deepcopy(run.model).eval()
    for name, weight in run.end(row_weights).weights.items():
        model.get_parameter(name).data.copy_(weight)
    return model


def smooth_mlp(outputs=3):
    return MLP(5, [6, 4], outputs, dropout=0.2, activation="gelu")


def run_of(make=smooth_mlp, data=None, objective="classification", shape=(5,), **changes):
    with seeded(0):
        data = data or Examples(torch.randn(ROWS, *shape).double(), torch.arange(ROWS) % 3)
    recipe = Training(**{"optimizer": "sgd", "lr": 0.05, "epochs": 2, "batch_size": 6} | changes)
    objective, device = resolve_objective(objective), torch.device("cpu")
    retraining = Retraining(
        lambda: make().double(), {}, recipe, data, data, device, objective=objective
    )
    trainer = Trainer(lambda: retraining, 7, Workers(1))
    return Run(trained(trainer.main_run, torch.ones(len(data))), data, trainer, objective)


def text_run(kind, frozen=0, **changes):
    """The tiny BERT or GPT-2 of `check_explainer`, with dropout and its lowest blocks `frozen`."""
    problem = default_problem(kind)

    def make():
        model = copy.deepcopy(problem.model)
        for module in model.modules():
            if isinstance(module, torch.nn.Dropout):
                module.p = 0.1
        for name, weight in model.named_parameters():
            if frozen and any(part in name for part in ("embeddings", "layer.0")):
                weight.requires_grad_(False)
        return model

    objective = "generation" if kind == "generation" else "classification"
    data = problem.data.subset(torch.arange(ROWS))
    return run_of(make, data, objective, **{"epochs": 1, "lr": 0.01} | changes)
