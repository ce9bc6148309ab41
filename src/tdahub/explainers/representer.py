"""Representer points (Yeh et al., 2018)."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from tdahub.data.batches import Inputs
from tdahub.data.containers import Collate
from tdahub.errors import ExplainerError
from tdahub.explainers.base import Checkpoints, Explainer, LoadCheckpoint, reads_queries
from tdahub.gradients.budget import Budget, count, positive
from tdahub.gradients.factory import derivatives_for
from tdahub.gradients.network import count_rows, in_float64, require_finite, rows_of, sweep
from tdahub.gradients.plain_run import full_precision
from tdahub.gradients.text_network import network_for
from tdahub.gradients.twin import Layers, modules_of
from tdahub.objectives.binary import Binary
from tdahub.objectives.classification import Classification
from tdahub.objectives.resolving import ObjectiveLike

_MOST_INNER_STEPS = 200


class RepresenterPoints(Explainer):
    """Each example's term in the target's logit, once the classifier is refitted with L2 decay.

    The refit is to the model's own probabilities. A row of attributions sums to the refitted
    logit, whatever the benchmark's measurement.

    Parameters
    ----------
    classifier_layer, layers : str, optional
        Two names for one thing: the final linear layer. By default, the one that runs last.
    features_layer : str, optional
        The module whose output that layer takes. By default, its input is used.
    damping : float
        The weight of the L2 penalty, as a multiple of the features' mean square.
    lmbd : float, optional
        That weight itself, as quanda takes it, in place of `damping`.
    epoch : int
        The most Newton steps of the refit. It usually converges in about ten.
    batch_size : int
        Examples in one forward pass. At least 256 are taken, as it changes no result.
    memory_gb : float, optional
        The most memory for the training set's features and the refit.
    model_id, cache_dir
        Accepted for quanda's scripts. Nothing is stored, so nothing can go stale.
    objective, collate_fn
        As in `GradientOptions`. The objective must be classification or binary.
    """

    grid: ClassVar = {
        "damping": tuple(float(f"{n}e{power}") for power in range(-5, 1) for n in (1, 3))
    }

    def __init__(
        self,
        model: nn.Module,
        train_dataset: Any,
        checkpoints: Checkpoints = None,
        checkpoints_load_func: LoadCheckpoint | None = None,
        *,
        objective: ObjectiveLike | None = None,
        classifier_layer: str | None = None,
        features_layer: str | None = None,
        layers: Layers = None,
        damping: float = 1e-3,
        lmbd: float | None = None,
        epoch: int = 100,
        batch_size: int = 256,
        memory_gb: float | None = None,
        model_id: str | None = None,
        cache_dir: str | Path | None = None,
        collate_fn: Collate | None = None,
    ) -> None:
        super().__init__(model, train_dataset, checkpoints, checkpoints_load_func)
        self._damping = positive("damping", damping)
        self._lmbd = None if lmbd is None else positive("lmbd", lmbd)
        self._steps = count("epoch", epoch)
        self._batch_size = max(256, count("batch_size", batch_size))
        self._network = network = network_for(
            self._trained_model(), self._read_rows(collate_fn), objective
        )
        self._derivatives = derivatives_for(network, objective)
        if not isinstance(found := self._derivatives.objective, Classification | Binary):
            raise ExplainerError(
                f"RepresenterPoints does not apply to {found.name}: it splits one class's logit "
                "in a refitted classifier. Use Similarity, or GradDot on the last layer."
            )
        named = {
            m
            for x in (classifier_layer, layers)
            if x is not None
            for m in modules_of(network.model, x)
        }
        classifier = next(iter(named)) if named else network.last_linear("Use Similarity.")
        self._entering = features_layer is None
        self._modules = (
            [classifier] if features_layer is None else modules_of(network.model, features_layer)
        )
        features, logits = self._features(network.sample)
        classes, width = logits.shape[1], features.shape[1]
        if len(named) > 1 or not (
            isinstance(classifier, nn.Linear) and classifier.weight.shape == (classes, width - 1)
        ):
            raise ExplainerError(
                f"RepresenterPoints needs one linear layer from the {width - 1} features to the "
                f"{classes} logits, not {list(named) or classifier}. Name it with "
                "classifier_layer=, and what feeds it with features_layer=."
            )
        budget = Budget("RepresenterPoints", memory_gb, network.device)
        self.query_block_size = budget.query_block_size(len(self.train_dataset))
        budget.require(
            8 * (len(self.train_dataset) * (3 * width + 8 * classes) + 4 * width**2),
            "the training set's features",
            "use GradDot with layers= set to the classifier",
        )

    @reads_queries
    @full_precision()
    def explain(self, test_data: Inputs, targets: Tensor) -> Tensor:
        test_data, targets, order = self._network.queries(test_data, targets)
        classes = self._classes(test_data, targets).tolist()
        features, coefficients, _ = self._fit
        queries = features.new_empty(count_rows(test_data), features.shape[1])
        for rows in self._network.batches(len(queries) or 1, test_data):
            queries[rows] = self._features(rows_of(test_data, rows))[0]
        scores = queries @ features.T
        for row, target in zip(scores, classes, strict=True):
            row.mul_(coefficients[target])
        return self._network.restored(scores.cpu(), order)

    @full_precision()
    def self_influence(self, batch_size: int = 32) -> Tensor:
        features, coefficients, labels = self._fit
        scores = coefficients.gather(0, labels[None])[0] * features.square().sum(1)
        return self._network.restored(scores.cpu())

    def _classes(self, inputs: Inputs, targets: Tensor) -> Tensor:
        return self._derivatives.targets(inputs, targets).flatten().long()

    def _features(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        """Return the features, with a 1 for the bias, and the logits."""
        inputs = self._network.labelled(inputs, None)[0]
        found, logits = self._network.activations(inputs, self._modules, entering=self._entering)
        require_finite(logits)
        return nn.functional.pad(found, (0, 1), value=1), logits

    @cached_property
    def _fit(self) -> tuple[Tensor, Tensor, Tensor]:
        """The features ``[N, D]``, their coefficients ``[C, N]`` and the labels ``[N]``."""
        spans = self._network.batches(self._batch_size)
        parts = [
            (*self._features(inputs), self._classes(inputs, labels))
            for _, inputs, labels in sweep(self._network.rows, spans, "Features")
        ]
        features, logits, labels = (torch.cat(part) for part in zip(*parts, strict=True))
        del parts
        decay = self._lmbd or self._damping * float(features.square().mean())
        if logits.shape[1] == 1:  # one logit is the difference of two
            logits = torch.cat([-logits, logits], 1) / 2
        wanted = in_float64(logits).softmax(1)
        fitted = fit_softmax(features, wanted, decay, self._steps)
        coefficients = (wanted - fitted) / (2 * decay * len(features))
        return features, coefficients.T.to(features).contiguous(), labels.to(features.device)


def fit_softmax(features: Tensor, wanted: Tensor, decay: float, steps: int) -> Tensor:
    """Minimise the mean cross-entropy plus ``decay ‖W‖²``, and return the probabilities ``[N, C]``.

    `features` is ``[N, D]``, and its precision sets the tolerance; `wanted` is float64 ``[N, C]``.
    """
    dtype, features = features.dtype, in_float64(features)
    tolerance = 1e-7 if dtype == torch.float64 else 1e-5
    # A rotation changes no probability, and in this one a diagonal is a good preconditioner.
    x = torch.linalg.eigh(features.T @ features).eigenvectors.T @ features.T  # [D, N]
    # With the examples last, a softmax over a few classes is vectorised along them.
    wanted, squares, penalty = wanted.T.contiguous(), x.square(), 2 * decay * len(features)

    # A Newton step need only be rough, so it is found in the features' own precision.
    rough_x = x.to(dtype)

    def evaluate(weights: Tensor) -> tuple[Tensor, Tensor]:
        log_p = (weights @ x).log_softmax(0)
        return penalty / 2 * weights.square().sum() - (wanted * log_p).sum(), log_p.exp()

    def curve(direction: Tensor) -> Tensor:
        change = direction @ rough_x
        return (
            change.sub_((rough_p * change).sum(0)).mul_(rough_p) @ rough_x.T + penalty * direction
        )

    weights = x.new_zeros(len(wanted), len(x))
    loss, p = evaluate(weights)
    for _ in range(steps + 1):
        gradient = (p - wanted) @ x.T + penalty * weights
        # The representer theorem holds to the extent that the two terms of the gradient cancel.
        if gradient.norm() <= tolerance * penalty * weights.norm() + 1e-14 * len(features):
            return p.T
        rough_p, diagonal = p.to(dtype), (p * (1 - p)) @ squares.T + penalty
        step = _conjugate_gradients(curve, -gradient.to(dtype), diagonal.to(dtype)).double()
        for _ in range(60):
            new_loss, new_p = evaluate(weights + step)
            if new_loss <= loss * (1 + 1e-13) + 1e-4 * (gradient * step).sum():
                break
            step /= 2
        weights, loss, p = weights + step, new_loss, new_p
    raise ExplainerError(
        f"The classifier's refit did not converge in {steps} steps. Raise epoch, or damping."
    )


def _conjugate_gradients(
    multiply: Callable[[Tensor], Tensor], target: Tensor, diagonal: Tensor
) -> Tensor:
    """Solve roughly: far from the optimum, an exact Newton step would be wasted."""
    solution, residual = torch.zeros_like(target), target.clone()
    direction = residual / diagonal
    size = first = (residual * direction).sum()
    for _ in range(_MOST_INNER_STEPS):
        product = multiply(direction)
        length = size / (direction * product).sum()
        solution += length * direction
        residual -= length * product
        size, previous = (residual.square() / diagonal).sum(), size
        if size <= 1e-2 * first:
            break
        direction = residual / diagonal + size / previous * direction
    return solution
