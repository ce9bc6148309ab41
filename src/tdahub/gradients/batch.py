"""The gradients of a batch of rows, layer by layer."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from tdahub.errors import ExplainerError, suggest
from tdahub.gradients.budget import RELEASE_BYTES, count, release_freed
from tdahub.gradients.factors import Factors, Matrices, cat, dense
from tdahub.gradients.inner_products import add_dots, paired_dots
from tdahub.gradients.plain_run import full_precision
from tdahub.gradients.projections import from_both_sides, sketch


class Deferred(ABC):
    """One layer's matrices, which have inner products that cost less than forming them would."""

    @abstractmethod
    def add_dots(self, scores: Tensor, other: Matrices) -> None: ...

    @abstractmethod
    def dense(self) -> Tensor:
        """Return ``[B, O, I]``."""


class GradientBatch:
    """``B`` gradients, factorised where they can be. ``batch[layer]`` is one layer of them.

    What its methods return is on the model's device, in float32 at least.

    Attributes
    ----------
    scales : Tensor
        ``[B]``: each gradient is this multiple of a direction, which stays finite however well its
        row is fitted. For a classifier's loss they are ``1 − p`` and the margin's gradient.
    """

    def __init__(self, _parts: dict[str, Matrices | Deferred], _scales: Tensor) -> None:
        self._parts, self.scales = _parts, _scales

    def __len__(self) -> int:
        return len(self.scales)

    def __getitem__(self, layer: str) -> "GradientBatch":
        if layer not in self._parts:
            raise ExplainerError(f"There is no layer {layer!r}. {suggest(layer, self._parts)}")
        return GradientBatch({layer: self._parts[layer]}, self.scales)

    def directions(self) -> dict[str, Matrices]:
        """Return each layer's matrices, or their factors, without the `scales`."""
        return {name: _formed(part) for name, part in self._parts.items()}

    def emptied(self) -> Iterator[tuple[str, Matrices]]:
        """Yield what `directions` returns, and let go of each layer, so that none is held twice."""
        for name in list(self._parts):
            yield name, _formed(self._parts.pop(name))

    def factors(self, layer: str) -> tuple[Tensor, Tensor, Tensor]:
        """Return a layer's inputs and output gradients ``[K, ...]``, and their rows ``[K]``.

        The inputs end in a 1 where the layer has a bias column, and an embedding's are its ids.
        """
        found = self[layer]._parts[layer]
        if not isinstance(found, Factors) or len({x.one_hot for x in found.terms}) > 1:
            raise ExplainerError(
                f"{layer} has no factors in this batch. Linear layers, convolutions and untied "
                "embeddings have them in the batches of training(factored=True)."
            )
        columns = zip(*((x.left, x.right, x.owners) for x in found.terms), strict=True)
        left, right, rows = map(torch.cat, columns)
        inputs, gradients = (left, right) if found.transposed else (right, left)
        return inputs, gradients * self.scales[rows, None], rows

    def with_scales(self, scales: Tensor | float) -> "GradientBatch":
        """Return the same directions under other `scales`."""
        return GradientBatch(self._parts, torch.zeros_like(self.scales).add_(scales))

    def shares_directions(self, other: "GradientBatch") -> bool:
        """Return whether `other` differs from this batch by its scales alone."""
        return self._parts is other._parts

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.directions().values())

    @full_precision()
    def dot(self, other: "GradientBatch") -> Tensor:
        """Return every inner product, ``[B, len(other)]``."""
        scores = self.scales.new_zeros(len(self), len(other))
        for ours, theirs in zip(self._parts.values(), self._alike(other), strict=True):
            if isinstance(ours, Deferred):
                ours.add_dots(scores, theirs)
            else:
                add_dots(scores, ours, theirs)
        return scores.mul_(other.scales).mul_(self.scales[:, None])

    @full_precision()
    def paired_dot(self, other: "GradientBatch") -> Tensor:
        """Return the diagonal of `dot`, ``[B]``."""
        dots = list(map(paired_dots, self.directions().values(), self._alike(other)))
        return torch.stack(dots).sum(0) * self.scales * other.scales

    def norms(self) -> Tensor:
        """Return the Euclidean lengths, ``[B]``."""
        plain = self.with_scales(1)
        return plain.paired_dot(plain).clamp_min_(0).sqrt_() * self.scales.abs()

    @full_precision()
    def project(self, dim: int, seed: int = 0) -> Tensor:
        """Return ``[B, dim]``: a random projection that keeps inner products on average.

        It is a TensorSketch, and the same for all batches of the same layers, `dim` and `seed`.
        """
        features = self.scales.new_zeros(len(self), count("dim", dim))
        return sketch(list(self.directions().values()), features, seed).mul_(self.scales[:, None])

    @full_precision()
    def project_sides(self, rank: int, seed: int = 0) -> "GradientBatch":
        """Return the batch with each layer projected to ``rank × rank``, by random signs."""
        parts: dict[str, Matrices | Deferred] = {
            name: from_both_sides(matrices, count("rank", rank), seed, name, self.scales)
            for name, matrices in self.directions().items()
        }
        return GradientBatch(parts, self.scales)

    @full_precision()
    def dense(self) -> Tensor:
        """Return ``[B, P]``: each layer's ``[O, I]`` matrix in turn, flattened."""
        flat = torch.cat([dense(part).flatten(1) for part in self.directions().values()], 1)
        return flat.mul_(self.scales[:, None])

    def _alike(self, other: "GradientBatch") -> list[Matrices]:
        if list(self._parts) != list(other._parts):
            raise ExplainerError("An inner product needs the same layers on both sides.")
        return list(other.directions().values())


def join(batches: Sequence[GradientBatch]) -> GradientBatch:
    """Join `batches`, and empty them: each layer is freed as soon as it is copied."""
    if len(batches) == 1:
        return batches[0]
    parts: dict[str, Matrices | Deferred] = {}
    freed = 0
    for layer in zip(*(batch.emptied() for batch in batches), strict=True):
        names, matrices = zip(*layer, strict=True)
        parts[names[0]] = whole = cat(matrices)
        freed += whole.nbytes
        if freed > RELEASE_BYTES:
            release_freed()
            freed = 0
    return GradientBatch(parts, torch.cat([batch.scales for batch in batches]))


def _formed(part: Matrices | Deferred) -> Matrices:
    return part.dense() if isinstance(part, Deferred) else part
