"""The built-in objectives' derivatives: quicker than autograd's, and exact for a sure model."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from tdahub.data.batches import Inputs
from tdahub.data.text.padding import IGNORE
from tdahub.errors import ExplainerError
from tdahub.gradients.derivatives import LEAST_CURVATURE, Derivatives, HessianFactor, OutputGradient
from tdahub.gradients.network import count_rows
from tdahub.gradients.text_rows import Form, real_tokens
from tdahub.models.generation import answer_tokens
from tdahub.objectives.classification import margins
from tdahub.objectives.tagging import classes_last


class LogProb(Derivatives):
    """The loss is ``−log p``. Its slope is the margin's gradient, and ``1 − p``."""

    def measure(self, outputs: Tensor, targets: Tensor) -> OutputGradient:
        direction, misses = self.loss(outputs, targets)
        return direction, self.weights(misses)

    def weights(self, misses: Tensor) -> Tensor:
        """Return ``[B]``: the measurement's gradient as a multiple of the margin's."""
        return misses if self.measurement == "log_prob" else torch.ones_like(misses)


class Logistic(LogProb):
    def loss(self, outputs: Tensor, targets: Tensor) -> OutputGradient:
        signs = 2 * targets.reshape(-1, 1).to(outputs) - 1
        return signs, torch.sigmoid(-signs * outputs)[:, 0]

    def hessian_factors(self, outputs: Tensor, targets: Tensor) -> Iterator[HessianFactor]:
        signs, misses = self.loss(outputs, targets)
        factor = self.random_hessian_factor(outputs, targets, signs)
        yield factor, misses / factor.abs()[:, 0]

    def random_hessian_factor(self, outputs: Tensor, targets: Tensor, signs: Tensor) -> Tensor:
        return signs * _deviations(outputs)


class Softmax(LogProb):
    @property
    def n_hessian_factors(self) -> int:
        return self.width - 1

    def targets(self, inputs: Inputs, targets: Tensor) -> Tensor:
        if (outputs := self.network.sample_outputs).ndim != 2 or self.width < 2:
            raise ExplainerError(
                f"Expected logits [{len(outputs)}, C] of two or more classes, but the model "
                f"returned {list(outputs.shape)}. For other outputs, name their objective=."
            )
        return _class_targets(inputs, targets, self.width).to(self.network.device)

    def loss(self, outputs: Tensor, targets: Tensor) -> OutputGradient:
        return _margin_gradients(outputs, targets), torch.sigmoid(-margins(outputs, targets))

    def hessian_factors(self, outputs: Tensor, targets: Tensor) -> Iterator[HessianFactor]:
        """A softmax is a chain of two-way choices: this class, or one of those left.

        The label is chosen first, so the first factor has the margin's direction.
        """
        left, total = outputs, outputs.logsumexp(1)
        for step in range(self.width - 1):
            chosen = (targets + step) % self.width
            rest = left.scatter(1, chosen[:, None], -torch.inf)
            log_p = left.gather(1, chosen[:, None])[:, 0] - total
            variance = (log_p + rest.logsumexp(1) - left.logsumexp(1)).exp()
            length = variance.clamp_min(LEAST_CURVATURE).sqrt()
            share = None if step else torch.sigmoid(-margins(outputs, targets)) / length
            yield _margin_gradients(left, chosen) * length[:, None], share
            left = rest

    def random_hessian_factor(self, outputs: Tensor, targets: Tensor, signs: Tensor) -> Tensor:
        return _random_softmax_factor(outputs, signs)

    def hessian(self, outputs: Tensor, targets: Tensor) -> Callable[[Tensor], Tensor]:
        return _softmax_hessian(outputs)


class Logistics(Derivatives):
    """Each output has a logistic loss of its own, so the Hessian is diagonal."""

    def random_hessian_factor(self, outputs: Tensor, targets: Tensor, signs: Tensor) -> Tensor:
        return signs * _deviations(outputs)


class Positions(Derivatives):
    """For tagged tensors: each position has a softmax of its own."""

    def random_hessian_factor(self, outputs: Tensor, targets: Tensor, signs: Tensor) -> Tensor:
        factor = torch.empty_like(outputs)
        logits, signs, written = map(self._by_position, (outputs, signs, factor))
        written.copy_(_random_softmax_factor(logits, signs) * (targets != IGNORE)[..., None])
        return factor

    def hessian(self, outputs: Tensor, targets: Tensor) -> Callable[[Tensor], Tensor]:
        times = _softmax_hessian(self._by_position(outputs))

        def product(vectors: Tensor) -> Tensor:
            found = torch.empty_like(outputs)
            counted = (targets != IGNORE)[..., None]
            self._by_position(found).copy_(times(self._by_position(vectors)) * counted)
            return found

        return product

    def _by_position(self, flat: Tensor) -> Tensor:
        return classes_last(flat.unflatten(1, self.network.sample_outputs.shape[1:]))


class Answers(Softmax):
    """For generation and tagged text: the outputs are the predicted tokens' logits ``[A, V]``.

    The summed log-probability takes the margin's place, and ``1 − p`` is 1.
    """

    @property
    def n_hessian_factors(self) -> int:
        return (self.width - 1) * int(self.network.rows.sizes[:, 1].max())

    def targets(self, inputs: Any, targets: Tensor) -> Tensor:
        tokens = targets[targets != IGNORE]
        _class_targets(tokens, tokens, self.width)
        if self.network.rows.form is not Form.ANSWERS:
            return targets.long()
        # The last token is read by nothing, so a query may ask about another in its place.
        read = real_tokens(inputs)[:, 1:] & (targets[:, :-1] != IGNORE)
        if (read & (targets != inputs["input_ids"])[:, :-1]).any():
            raise ExplainerError(
                "Targets [B, T] are for generation, and must repeat the answer's tokens at their "
                "own positions in input_ids, with −100 elsewhere. Do not shift them."
            )
        return targets.long()

    def loss(self, outputs: Tensor, targets: Tensor) -> OutputGradient:
        tokens = answer_tokens(targets)[1][:, None]
        # Summing the other tokens' probabilities keeps 1 − p exact, however sure the model is.
        others = outputs.softmax(1).scatter_(1, tokens, 0).neg_()
        return others.scatter_(1, tokens, -others.sum(1, True)), outputs.new_ones(len(targets))

    def hessian_factors(self, outputs: Tensor, targets: Tensor) -> Iterator[HessianFactor]:
        # A backward pass sums over an example's tokens, so each pass takes one of them.
        answer = targets[:, 1:] != IGNORE
        places = answer.cumsum(1)[answer]
        for factor, _ in super().hessian_factors(outputs, answer_tokens(targets)[1]):
            for place in places.unique():
                yield factor * (places == place)[:, None], None


class WeightedSoftmax(Derivatives):
    """Smoothed labels and class weights scale each example's Hessian, and leave its shape."""

    def random_hessian_factor(self, outputs: Tensor, targets: Tensor, signs: Tensor) -> Tensor:
        scales = self.objective.loss(torch.zeros_like(outputs), targets) / math.log(self.width)
        return _random_softmax_factor(outputs, signs) * scales.sqrt()[:, None]


class Squares(Derivatives):
    def random_hessian_factor(self, outputs: Tensor, targets: Tensor, signs: Tensor) -> Tensor:
        return signs * math.sqrt(2)


def _deviations(logits: Tensor) -> Tensor:
    return (logits.sigmoid() * (-logits).sigmoid()).clamp_min(LEAST_CURVATURE).sqrt()


def _softmax_hessian(logits: Tensor) -> Callable[[Tensor], Tensor]:
    p, top = logits.softmax(-1), logits.argmax(-1, keepdim=True)
    reused = torch.empty_like(p)  # For a vocabulary, fresh pages cost more than the arithmetic.

    def product(vectors: Tensor) -> Tensor:
        # A shift changes nothing, and this one keeps 1 − p from being rounded away.
        weighted = torch.sub(vectors, vectors.gather(-1, top), out=reused).mul_(p)
        return weighted.addcmul_(p, weighted.sum(-1, keepdim=True), value=-1)

    return product


def _margin_gradients(logits: Tensor, targets: Tensor) -> Tensor:
    index = targets[:, None]
    return logits.scatter(1, index, -torch.inf).softmax(1).neg_().scatter_(1, index, 1)


def _random_softmax_factor(logits: Tensor, signs: Tensor) -> Tensor:
    # Sampling a label would be right on average too, but it almost always draws a trained model's
    # own prediction.
    roots = logits.softmax(-1).clamp_min_(LEAST_CURVATURE).sqrt_()
    noise = signs.mul_(roots)
    return noise.addcmul_(roots.square_(), noise.sum(-1, keepdim=True), value=-1)


def _class_targets(inputs: Inputs, targets: Tensor, n_classes: int) -> Tensor:
    """Return `targets` as ``[B]`` class indices, or refuse them."""
    classes, size = torch.as_tensor(targets), count_rows(inputs)
    if classes.shape != (size,) or (size and classes.is_floating_point()):
        raise ExplainerError(
            f"Expected [{size}] integer targets for {size} inputs, but got "
            f"{list(classes.shape)} of {classes.dtype}. If they are no classes, name their "
            "objective=, such as 'regression'."
        )
    if len(wrong := classes[(classes < 0) | (classes >= n_classes)]):
        raise ExplainerError(
            f"A label or target is {int(wrong[0])}, but the classes are 0 to {n_classes - 1}."
        )
    return classes.long()
