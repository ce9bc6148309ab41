"""Each objective beside its loss and measurements, written with torch's own functions."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.nn import functional as F

from tdahub.objectives import Objective


class Huber(Objective):
    def __init__(self, delta=0.5):
        self.delta = delta

    def loss(self, outputs, targets):
        return F.huber_loss(outputs, targets, reduction="none", delta=self.delta).sum(1)

    def measure(self, outputs, targets):
        return -(outputs - targets).square().sum(1).sqrt()


class Poisson(Objective):
    """Its loss couples the outputs, so its Hessian is not diagonal."""

    def loss(self, outputs, targets):
        return outputs.sum(1).exp() - targets * outputs.sum(1) + outputs[:, 0] ** 2

    def measure(self, outputs, targets):
        return outputs[:, 1] * (1 + targets)


@dataclass
class Case:
    objective: object
    outputs: int
    targets: Callable
    loss: Callable
    measures: dict


def classes(count):
    return lambda rows, random: torch.randint(count, (rows,), generator=random)


def numbers(*shape):
    return lambda rows, random: torch.randn(rows, *shape, generator=random)


def log_prob(logits, labels):
    return -F.cross_entropy(logits, labels, reduction="none")


def log_odds(log_p):
    return log_p - torch.log1p(-log_p.exp())


def logistic(logits, labels):
    return F.binary_cross_entropy_with_logits(logits[:, 0], labels.to(logits), reduction="none")


def errors(outputs, targets):
    return outputs - targets.view_as(outputs)


def classification(**args):
    def loss(logits, labels):
        weights = logits.new_tensor(args.get("class_weights", [1, 1, 1]))
        smoothing = args.get("label_smoothing", 0)
        return F.cross_entropy(logits, labels, weights, reduction="none", label_smoothing=smoothing)

    measures = {"margin": lambda z, y: log_odds(log_prob(z, y)), "log_prob": log_prob}
    return Case({"name": "classification", "args": args}, 3, classes(3), loss, measures)


def regression(outputs, *shape):
    measures = {
        "neg_abs_error": lambda z, y: -errors(z, y).abs().sum(1),
        "neg_squared_error": lambda z, y: -errors(z, y).square().sum(1),
        "output": lambda z, y: z.sum(1),
    }
    return Case(
        "regression", outputs, numbers(*shape), lambda z, y: errors(z, y).square().sum(1), measures
    )


def own(objective, targets):
    return Case(objective, 2, targets, objective.loss, {"measure": objective.measure})


CASES = {
    "classification": classification(),
    "smoothed": classification(label_smoothing=0.2),
    "weighted": classification(class_weights=[0.5, 0, 3]),
    "smoothed and weighted": classification(label_smoothing=0.2, class_weights=[0.5, 1, 3]),
    "binary": Case(
        "binary",
        1,
        classes(2),
        logistic,
        {"margin": lambda z, y: z[:, 0] * (2 * y - 1), "log_prob": lambda z, y: -logistic(z, y)},
    ),
    "regression": regression(1),
    "regression of three": regression(3, 3),
    "huber": own(Huber(), numbers(2)),
    "poisson": own(Poisson(), classes(5)),
}
