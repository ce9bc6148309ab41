"""Each layer's curvature as a diagonal in the eigenbasis of two Kronecker factors, and its fit."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from tdahub.data.memory import on_disk
from tdahub.gradients.batch import Deferred, GradientBatch
from tdahub.gradients.budget import FEWER_LAYERS
from tdahub.gradients.curvature.bases import Eigenbasis, bases_for
from tdahub.gradients.directions import Directions
from tdahub.gradients.factors import Factors, Matrices, dense, looked_up
from tdahub.gradients.inner_products import add_dots, add_squares, paired_dots
from tdahub.gradients.network import even_spans, in_float64
from tdahub.gradients.per_example import Gradients

EIGENBASES = "the layers' eigenbases"
_LAYERS_AT_ONCE = 32  # whose factors are taken. An adapter's are far larger than its gradient.


class KroneckerCurvature:
    """One layer. Without `bases` it keeps the plain ones, and its curvature is the diagonal."""

    def __init__(self, bases: list[Eigenbasis], eigenvalues: Tensor) -> None:
        self.bases, self._eigenvalues, self._device = bases, eigenvalues, eigenvalues.device
        self._cut: tuple[Tensor, Tensor] | None = None

    @property
    def eigenvalues(self) -> Tensor:
        """``[O, I]``."""
        return self._eigenvalues.to(self._device)

    def add_covariances(self, matrices: Matrices) -> None:
        for term in matrices.terms if isinstance(matrices, Factors) and self.bases else ():
            for basis, factors in zip(self.bases, (term.left, term.right), strict=True):
                basis.add(factors)

    def add_eigenvalues(self, matrices: Matrices) -> None:
        add_squares(self._eigenvalues, self.rotate(matrices))

    def move_to_disk(self) -> None:
        self._eigenvalues = on_disk(self._eigenvalues, EIGENBASES)
        for basis in self.bases:
            basis.tensors = [on_disk(tensor, EIGENBASES) for tensor in basis.tensors]

    def damp(self, shift: float, rank: int | None) -> None:
        """Add `shift` to the eigenvalues. A `rank` cuts their inverse to so many outer products."""
        self._shift = shift
        if rank is not None:
            # An entry's error counts in proportion to the gradients that it multiplies.
            damped = self.eigenvalues + shift
            rows, columns = damped.mean(1, keepdim=True), damped.mean(0, keepdim=True)
            u, s, v = torch.linalg.svd(in_float64(rows * columns / damped), False)
            self._cut = ((u * s)[:, :rank].to(rows) / rows).T, v[:rank].to(rows) / columns

    def inverse(self, rows: Tensor | slice = slice(None)) -> Tensor:
        """Return the inverse of the damped eigenvalues ``[O, I]``, or some `rows` of it."""
        if self._cut:
            return self._cut[0].T[rows] @ self._cut[1]
        return (self.eigenvalues[rows] + self._shift).reciprocal_()

    def precondition(self, matrices: Matrices, *, defer: bool) -> Matrices | Deferred:
        """Apply the inverse curvature. Where that makes factors dense, it may be left to `dot`."""
        if isinstance(matrices, Factors) and (term := looked_up(matrices)):
            return matrices.mapped(lambda ids: ids, self.inverse(term.left).mul)
        rotated = self.rotate(matrices)
        if isinstance(rotated, Factors) and self._cut:
            return self.rotate(rotated.scaled(*self._cut), back=True)
        deferred = _Rotated(self, rotated)
        return deferred if defer and isinstance(rotated, Factors) else deferred.dense()

    def paired_dots(self, a: Matrices, b: Matrices) -> Tensor:
        """Return the inner product of each row's two gradients under the inverse, ``[B]``."""
        if looked_up(a):
            scaled: Any = self.precondition(a, defer=False)
            return paired_dots(scaled, b)
        rotated = self.rotate(a)
        return paired_dots(rotated, rotated if b is a else self.rotate(b), self.inverse())

    def rotate(self, matrices: Matrices, back: bool = False) -> Matrices:
        if not self.bases:
            return matrices
        left, right = (partial(basis.rotate, back=back) for basis in self.bases)
        if isinstance(matrices, Factors):
            return matrices.mapped(left, right)
        return right(left(matrices.mT).mT)


@dataclass(frozen=True)
class _Rotated(Deferred):
    """Queries in a layer's eigenbasis. Each product rotates the other side too, and divides."""

    layer: KroneckerCurvature
    queries: Matrices

    def add_dots(self, scores: Tensor, other: Matrices) -> None:
        add_dots(scores, self.queries, self.layer.rotate(other), self.layer.inverse())

    def dense(self) -> Tensor:
        return dense(self.layer.rotate(dense(self.queries) * self.layer.inverse(), back=True))


Make = Callable[[str, list[Eigenbasis], Tensor], KroneckerCurvature]


class KroneckerFit:
    """Plans the fit of `copies` curvatures, and refuses one whose largest layer does not fit.

    If all the layers do not fit at once, they take turns, and then wait in temporary files.
    """

    def __init__(self, gradients: Gradients, curvature: str, seed: int, copies: int = 1) -> None:
        self._gradients = gradients
        self._directions = Directions(gradients.derivatives, curvature, seed)
        budget, item = gradients.plan.budget, gradients.network.dtype.itemsize
        bases = {name: self._bases(name) for name in gradients.layers}
        sizes = {
            name: item * (height * width + sum(basis.numbers for basis in bases[name]))
            for name, (height, width) in gradients.layers.items()
        }
        work = max([0, *(basis.work_bytes for own in bases.values() for basis in own)])
        largest, self._held = max(sizes.values()), copies * sum(sizes.values())
        budget.require(2 * largest + work, EIGENBASES, FEWER_LAYERS)
        self._turns = [list(sizes)]
        self._in_turns = max(2 * self._held, self._held + work) > budget.bytes
        if self._in_turns:
            room, self._held, self._turns = (budget.bytes - work) / 2, largest, [[]]
            for name, size in sizes.items():
                if size + sum(map(sizes.__getitem__, self._turns[-1])) > room:
                    self._turns.append([])
                self._turns[-1].append(name)

    def reserve(self, per_row: int, more: int = 0) -> None:
        """Set aside room for the curvatures, `more` bytes, and `per_row` numbers a gradient."""
        self._gradients.reserve(self._held + more, per_row, EIGENBASES, FEWER_LAYERS)

    @cached_property
    def layers(self) -> dict[str, KroneckerCurvature]:
        """The fit at the present weights."""
        return self.fit(lambda _, *parts: KroneckerCurvature(*parts), lambda: [None])

    def _bases(self, layer: str) -> list[Eigenbasis]:
        gradients, shape = self._gradients, self._gradients.layers[layer]
        # No eigenbasis of a vocabulary would fit.
        is_head = gradients.network.generates and shape[0] == gradients.derivatives.width
        return bases_for(layer, shape) if layer in gradients.engine.factored and not is_head else []

    def fit(self, make: Make, visit: Callable[[], Iterable[None]]) -> dict[str, Any]:
        """Return each layer, fitted to the summed curvature at the weights that `visit` loads."""
        network, layers = self._gradients.network, dict[str, Any]()
        for names in self._turns:
            turn = {
                name: make(name, self._bases(name), network.zeros(*self._gradients.layers[name]))
                for name in names
            }
            self._fit_turn(turn, visit)
            for layer in turn.values() if self._in_turns else ():
                layer.move_to_disk()
            layers |= turn
        return layers

    def _fit_turn(
        self, turn: Mapping[str, KroneckerCurvature], visit: Callable[[], Iterable[None]]
    ) -> None:
        gradients, plan = self._gradients, self._gradients.plan
        layers = [gradients.engine.layers[name] for name in turn]
        factored = [layer for layer in layers if turn[layer[0]].bases]

        def passes() -> Iterator[Any]:
            for _ in visit():
                yield from (each for _, each in gradients.curvature_passes(self._directions))

        # The eigenvalues need the same gradients again. They have the queries' room until then.
        size = len(gradients.dataset) * self._directions.count * plan.row_bytes
        kept: list[dict[str, Matrices]] | None = None if self._in_turns else []
        for backward in passes():
            for some in even_spans(len(factored), _LAYERS_AT_ONCE):
                for name, matrices in backward.gradients(factored[some], factored=True).items():
                    turn[name].add_covariances(matrices)
            if kept is not None:
                kept.append(backward.gradients(layers))
                used = len(kept) * sum(matrices.nbytes for matrices in kept[-1].values())
                kept = kept if max(size, used) <= plan.query_bytes else None
            del backward  # before the next is made
        for layer in turn.values():
            # A layer that no training row reached has no covariance.
            layer.bases = [basis for basis in layer.bases if basis.tensors]
            for basis in layer.bases:
                basis.finish()
        for found in kept or map(lambda backward: backward.gradients(layers), passes()):  # noqa: C417
            for name in turn:
                turn[name].add_eigenvalues(found.pop(name))


class KroneckerInverse:
    """The inverse of the fitted `layers`, damped by a multiple of their mean eigenvalue.

    Attributes
    ----------
    shift : float
        ``λ``.
    """

    def __init__(
        self,
        gradients: Gradients,
        layers: Mapping[str, KroneckerCurvature],
        damping: float,
        ranks: Mapping[str, int],
    ) -> None:
        self._gradients, self._layers = gradients, layers
        trace = float(torch.stack([layer.eigenvalues.sum() for layer in layers.values()]).sum())
        self.shift = damping * trace / gradients.n_parameters or 1.0
        for name, layer in layers.items():
            layer.damp(self.shift, ranks.get(name))

    def times(self, queries: GradientBatch) -> GradientBatch:
        """Apply it to `queries`, which it empties.

        They become dense where that fits, and spares rotating the training rows.
        """
        gradients, parts = self._gradients, {}
        room = gradients.plan.query_bytes - queries.nbytes - len(queries) * gradients.plan.per_row
        for name, matrices in queries.emptied():
            size, height, width = matrices.shape
            defer = False
            if isinstance(matrices, Factors):
                positions = len(matrices.terms[0].right) / size * len(gradients.dataset)
                saved = positions * (height**2 + width**2) - size * height * width * (
                    height + width
                )
                needed = size * height * width * queries.scales.itemsize
                defer = saved < 0 or 3 * needed > room
                room -= 0 if defer else needed
            parts[name] = self._layers[name].precondition(matrices, defer=defer)
        return GradientBatch(parts, queries.scales)

    def paired_dot(self, a: GradientBatch, b: GradientBatch) -> Tensor:
        """Return the diagonal of ``times(a).dot(b)``."""
        ours, theirs = a.directions(), b.directions()
        dots = [layer.paired_dots(ours[name], theirs[name]) for name, layer in self._layers.items()]
        return torch.stack(dots).sum(0) * a.scales * b.scales
