"""One optimizer step, differentiated for many queries at once."""

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor

from tdahub.training.fixed_run import Batch, FixedRun, State
from tdahub.training.updates import UPDATES

WEIGHT, _GRADIENT = "weight", "gradient"
# The queries' derivatives ``[Q, ...]`` in a state: by parameter, then by WEIGHT or a moment's name.
Adjoint = dict[str, dict[str, Tensor]]
# An update's derivatives in one of its inputs, by output. None stands for 1.
_Slopes = dict[str, Tensor | None]


class OptimizerStep:
    """The step from `state` along `grads`.

    An update treats each number apart. So one pass of autograd gives all its partial derivatives,
    and what is left for each query is a few products with those.
    """

    def __init__(
        self, run: FixedRun, state: State, batch: Batch, grads: Mapping[str, Tensor]
    ) -> None:
        self._grads = {name: grad.detach() for name, grad in grads.items()}
        self._factor, self._factor_slopes = 1.0, {}
        if run.recipe.max_grad_norm:
            leaves = {name: grad.detach().requires_grad_() for name, grad in grads.items()}
            if (factor := run.clipping(leaves)) < 1:
                found = torch.autograd.grad(factor, list(leaves.values()))
                self._factor_slopes = dict(zip(leaves, found, strict=True))
                self._factor = factor.item()
        inputs: dict[tuple[str, str], Tensor] = {}
        outputs = defaultdict(list)
        for name, grad in self._grads.items():
            given = {_GRADIENT: grad * self._factor, **state.moments[name]}
            given[WEIGHT] = state.weights[name]
            old = {kind: x.detach().requires_grad_() for kind, x in given.items()}
            inputs |= {(name, kind): x for kind, x in old.items()}
            weight, moments = UPDATES[run.recipe.optimizer](
                old.pop(WEIGHT), old.pop(_GRADIENT), old, state.updates[name] + 1, batch.settings
            )
            for kind, x in {WEIGHT: weight, **moments}.items():
                outputs[kind].append(x)
        self._slopes: dict[str, dict[str, _Slopes]] = {name: {} for name in grads}
        for output, values in outputs.items():
            ones = [torch.ones_like(value) for value in values]
            seeds = set(map(id, ones))
            found = torch.autograd.grad(
                values, list(inputs.values()), ones, True, allow_unused=True
            )
            for (name, kind), slope in zip(inputs, found, strict=True):
                slopes = self._slopes[name].setdefault(kind, {})
                if slope is not None:
                    # None stands for a derivative of 1, which saves a product.
                    slopes[output] = None if id(slope) in seeds else slope

    def pull(self, adjoint: Adjoint) -> dict[str, Tensor]:
        """Take `adjoint` back through the update, and return the derivatives in the gradients."""
        pulled = {}
        for name, slopes in self._slopes.items():
            after, before, waiting = adjoint[name], {}, list(slopes.values())
            for kind in slopes:
                own = waiting.pop(0)
                spent = not any(kind in others for others in waiting)
                before[kind] = _combined(after, own, kind if spent else None)
            pulled[name], adjoint[name] = before.pop(_GRADIENT), before
        if self._factor_slopes:
            along = dots(pulled, self._grads)
            for name, x in pulled.items():
                x.mul_(self._factor).flatten(1).addr_(along, self._factor_slopes[name].flatten())
        return pulled


def dots(vectors: Mapping[str, Tensor], other: Mapping[str, Tensor]) -> Tensor:
    """Return ``[Q]``: the inner product of each of `vectors` ``[Q, ...]`` with `other`."""
    return torch.stack([x.flatten(1) @ other[name].flatten() for name, x in vectors.items()]).sum(0)


def _combined(adjoints: Mapping[str, Tensor], slopes: _Slopes, spent: str | None) -> Tensor:
    """Return the sum of each adjoint times its slope. It may overwrite the one that is `spent`."""
    # Nothing depends on the last step's moments, so they have no adjoint.
    kinds = sorted(slopes.keys() & adjoints.keys(), key=lambda kind: (kind != spent, kind))
    total, slope = adjoints[kinds[0]], slopes[kinds[0]]
    out = total if kinds[0] == spent else torch.empty_like(total)
    if slope is not None:
        total = torch.mul(total, slope, out=out)
    for kind in kinds[1:]:
        if (slope := slopes[kind]) is None:
            total = torch.add(total, adjoints[kind], out=out)
        else:
            total = torch.addcmul(total, adjoints[kind], slope, out=out)
    return out if total is out else out.copy_(total)
