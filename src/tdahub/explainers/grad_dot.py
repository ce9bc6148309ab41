"""The inner product of two gradients, and its cosine."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from tdahub.data.batches import Inputs
from tdahub.explainers.gradient_explainer import GradientExplainer
from tdahub.gradients.blocks import Blocks
from tdahub.gradients.closed_forms import LogProb


class GradDot(GradientExplainer):
    """``⟨∇measurement(query), −∇loss(example)⟩``: the effect of one small step on the example.

    Parameters
    ----------
    temperature : float
        Divides the logits, so that rows which the model has fitted count for more.
    objective : str or Objective, optional
        What the model was trained on, and what is measured. By default classification, binary for
        one logit, or generation.
    loss_fn : callable, optional
        ``f(outputs, targets) -> [B]``, or one of torch's loss modules, in place of its loss.
    measurement : str
        One of the objective's. ``"margin"`` means its default, if it has no margin.
    layers : str or list of str, optional
        The modules whose parameters count. By default, every trainable parameter does.
    batch_size : int, optional
        The most examples in one pass through the model. By default it suits the model's size.
    memory_gb : float
        The most memory to use, beside the model, the data and the scores.
    collate_fn : callable, optional
        Makes ``(inputs, targets)``, or a dict with ``labels``, of a list of training examples.
    """


class GradCos(GradientExplainer):
    """The cosine of `GradDot`'s two gradients, with the same arguments.

    For a classifier it is the same for both measurements, and defined however sure the model is.
    """

    def _queries(
        self, test_data: Inputs, targets: Tensor
    ) -> Iterator[tuple[slice, Blocks, Tensor]]:
        for rows, queries, _ in super()._queries(test_data, targets):
            yield rows, queries, _inverse_norms(queries)
            del queries

    def _scores(self, test_data: Inputs, targets: Tensor) -> Tensor:
        scores = self._new_scores(test_data, targets)
        for rows, queries, scale in self._queries(test_data, targets):
            for columns, gradients, _ in self._training:
                products = queries.dot(gradients).mul_(scale[:, None])
                scores[rows, columns] = products.mul_(_inverse_norms(gradients)).cpu()
                del gradients  # before the next are made
            del queries
        return scores

    def _diagonal(self) -> Tensor:
        if isinstance(self._derivatives, LogProb):
            return self._training.each(_inverse_norms)[0].sign()
        parts = [
            self._as_queries(rows, partial(self._products, examples=g)) * _inverse_norms(g)
            for rows, g, _ in self._training
        ]
        cosines = torch.cat(parts).cpu()
        # Rounding errors in cosines of 1 would be scored as a ranking.
        return cosines.where(
            cosines.abs() < 1 - 100 * torch.finfo(cosines.dtype).eps, cosines.sign()
        )


def _inverse_norms(gradients: Blocks) -> Tensor:
    squares = gradients.paired_dot(gradients)
    return torch.where(squares <= 0, 0, squares.rsqrt())
