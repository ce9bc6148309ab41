"""A batch's gradient, differentiated in the weights and the row weights for many queries."""

import warnings
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor

from tdahub.training.fixed_run import Batch, FixedRun, State


class Hessian:
    """For any model: autograd goes through the gradient's graph, once for a block of queries.

    Attributes
    ----------
    rows : Tensor
        ``[B]``: the batch's training rows, in the order that `pull` gives them in.
    grads : dict
        The gradients of the batch's loss.
    """

    def __init__(self, run: FixedRun, state: State, batch: Batch) -> None:
        self._run, self.rows = run, torch.cat([part.rows for part in batch.parts])
        self._weights = {name: w.detach().requires_grad_() for name, w in state.weights.items()}
        like = next(iter(self._weights.values()))
        self._row_weights = like.new_ones(len(self.rows), requires_grad=True)
        # Numbered within the batch, or every step would give a derivative in all N weights.
        places = torch.arange(len(self.rows), device=run.device)
        groups = places.split([len(part.rows) for part in batch.parts])
        parts = [part._replace(rows=own) for own, part in zip(groups, batch.parts, strict=True)]
        with run.drawing_from(state):
            self.grads = run.gradients(
                self._weights, replace(batch, parts=parts), self._row_weights
            )

    def pull(self, vectors: Mapping[str, Tensor], totals: Mapping[str, Tensor]) -> Tensor:
        """Add the Hessian times `vectors` ``[Q, ...]`` to `totals`.

        Return ``[Q, B]``: the product of each vector with each row's share of the gradient.
        """
        names = [name for name, grad in self.grads.items() if grad.requires_grad]
        leaves = [self._row_weights, *(self._weights[name] for name in self.grads)]

        def pull_one(*each: Tensor) -> tuple[Tensor, ...]:
            grads = [self.grads[name] for name in names]
            return torch.autograd.grad(grads, leaves, each, True, materialize_grads=True)

        def pull_all() -> Iterable[Tensor]:
            given = [vectors[name] for name in names]
            # Some derivatives cannot be vectorised, such as max pooling's.
            with suppress(RuntimeError), warnings.catch_warnings():
                warnings.filterwarnings("ignore", "There is a performance drop")
                return torch.vmap(pull_one)(*given)
            return map(torch.stack, zip(*map(pull_one, *given), strict=True))

        scores, *products = self._run.holding(self._weights, pull_all)
        for name, product in zip(self.grads, products, strict=True):
            totals[name].add_(product)
        return scores
