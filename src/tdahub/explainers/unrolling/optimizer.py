"""One optimizer step, differentiated for many queries at once."""

from collections.abc import Mapping

import torch
from torch import Tensor

from tdahub.training.fixed_run import Batch, FixedRun, State
from tdahub.training.updates import UPDATES

WEIGHT, _GRADIENT = "weight", "gradient"
# The queries' derivatives ``[Q, ...]`` in a state: by parameter, then by WEIGHT or a moment's name.
Adjoint = dict[str, dict[str, Tensor]]


class OptimizerStep:
    """The step from `state` along `grads`.

    An update treats each number apart. So one pass of autograd gives all its partial derivatives,
    and what is left for each query is a few products with those.
    """

    @torch.enable_grad()
    def __init__(
        self, run: FixedRun, state: State, batch: Batch, grads: Mapping[str, Tensor]
    ) -> None:
        self._grads = {name: grad.detach() for name, grad in grads.items()}
        self._factor, self._factor_slopes = 1.0, {}
        if run.recipe.max_grad_norm:
            leaves = {name: grad.detach().requires_grad_() for name, grad in grads.items()}
            if (factor := run.clipping(leaves)) < 1:
                self._factor = factor.item()
                self._factor_slopes = dict(
                    zip(leaves, torch.autograd.grad(factor, list(leaves.values())), strict=True)
                )
        inputs, outputs = {}, {}
        for name, grad in self._grads.items():
            given = {WEIGHT: state.weights[name], _GRADIENT: grad * self._factor}
            old = {k: x.detach().requires_grad_() for k, x in (given | state.moments[name]).items()}
            inputs |= {(name, kind): x for kind, x in old.items()}
            weight, moments = UPDATES[run.recipe.optimizer](
                old.pop(WEIGHT), old.pop(_GRADIENT), old, state.steps + 1, batch.settings
            )
            for kind, value in {WEIGHT: weight, **moments}.items():
                outputs.setdefault(kind, []).append(value)
        # By parameter and input, then by output.
        self._slopes: dict[str, dict[str, dict[str, Tensor]]] = {name: {} for name in grads}
        for output, values in outputs.items():
            ones = [torch.ones_like(value) for value in values]
            found = torch.autograd.grad(
                values, list(inputs.values()), ones, retain_graph=True, allow_unused=True
            )
            for (name, kind), slope in zip(inputs, found, strict=True):
                if slope is not None:
                    self._slopes[name].setdefault(kind, {})[output] = slope

    def pull(self, adjoint: Adjoint) -> dict[str, Tensor]:
        """Take `adjoint` back through the update, and return the derivatives in the gradients."""
        pulled = {}
        for name, slopes in self._slopes.items():
            after = adjoint[name]
            adjoint[name] = {kind: _combined(after, each) for kind, each in slopes.items()}
            pulled[name] = adjoint[name].pop(_GRADIENT)
        if self._factor_slopes:
            along = sum(x.flatten(1) @ self._grads[name].flatten() for name, x in pulled.items())
            for name, x in pulled.items():
                x.mul_(self._factor).add_(torch.tensordot(along, self._factor_slopes[name], 0))
        return pulled


def _combined(adjoints: Mapping[str, Tensor], slopes: Mapping[str, Tensor]) -> Tensor:
    # Nothing depends on the last step's moments, so they have no adjoint.
    first, *others = ((adjoints[kind], x) for kind, x in slopes.items() if kind in adjoints)
    total = torch.mul(*first)
    for term in others:
        total.addcmul_(*term)
    return total
