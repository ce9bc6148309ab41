"""Each loss term's share of an inner product with a row's gradient."""

import torch
from torch import Tensor

from tdahub.data.text.padding import IGNORE
from tdahub.errors import ExplainerError
from tdahub.gradients.batch import GradientBatch
from tdahub.gradients.jacobian import Jacobian, require_second_derivatives
from tdahub.gradients.per_example import Gradients
from tdahub.gradients.plain_run import twice_differentiable

_ADVICE = "explain_tokens", "Use explain."


class TokenShares:
    """For some training `rows` ``[R]`` of a model that predicts tokens or tags them.

    Attributes
    ----------
    width : int
        ``T``, the length of their longest targets.
    """

    def __init__(self, gradients: Gradients, rows: Tensor) -> None:
        self._gradients, self._network = gradients, gradients.network
        if not self._network.by_token:
            raise ExplainerError(
                "explain_tokens splits a row's score among the terms of its loss, and under "
                f"{gradients.derivatives.objective.name} a row has only one. Use explain."
            )
        # The network's rows are in order of length, so that passes of them have little padding.
        self._places, self._order = self._network.order.argsort()[rows].sort()
        sizes = self._network.row_sizes[self._places]
        self._spans = gradients.plan.passes(2 * sizes, torch.inf, 0)  # A second graph is made.
        self.width = max([0, *(self._take(span)[1].shape[1] for span in self._spans)])
        with twice_differentiable(*_ADVICE):
            require_second_derivatives(self._network, gradients.weights)

    def _take(self, span: slice) -> tuple[dict[str, Tensor], Tensor]:
        return self._network.rows.take(self._places[span])

    def __call__(self, vectors: GradientBatch) -> Tensor:
        """Return ``[Q, R, T]``: the product of each vector with minus each term's gradient."""
        gradients, network = self._gradients, self._network
        parts = [list(gradients.by_parameter(row).values()) for row in vectors.dense()]
        shares = torch.zeros(len(parts), len(self._places), self.width, dtype=network.dtype)
        for span in self._spans:
            inputs, targets = self._take(span)
            batch, labels = network.labelled(inputs, targets)
            if not (counted := labels[:, 1:] != IGNORE).any():
                continue
            with twice_differentiable(*_ADVICE):
                jacobian = Jacobian(network, gradients.weights, batch)
                logits = jacobian.logits / gradients.engine.temperature
                descent = gradients.derivatives.loss(logits, labels)[0]
                terms = torch.stack([(jacobian.forward(x) * descent).sum(1) for x in parts])
            rows, positions = counted.nonzero().cpu().T
            # A causal model's first target is predicted by nothing.
            positions += targets.shape[1] - counted.shape[1]
            shares[:, self._order[span][rows], positions] = terms.cpu()
            del jacobian, logits, descent  # before the next pass is made
        return shares
