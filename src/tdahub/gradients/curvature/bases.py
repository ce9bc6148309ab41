"""An orthogonal basis for one side of a layer, fitted to the covariance of its factors."""

import torch
from torch import Tensor

from tdahub._randomness import generator
from tdahub.gradients.curvature.ridge import add_outer_products
from tdahub.gradients.network import in_float64

# Beyond this width, float64 would double a long wait on a CPU, for a covariance of float32.
_WIDE = 1024
_LEADING = 128


class Eigenbasis:
    """The covariance's eigenvectors. Call `add` with all factors, then `finish`, then `rotate`.

    Attributes
    ----------
    tensors : list
        All that it holds. They may be moved to a file, from which each use reads them.
    """

    def __init__(self, width: int) -> None:
        self._width, self.tensors = width, list[Tensor]()
        self.numbers = width**2
        # An eigendecomposition works in four matrices, of float64 at most.
        self.work_bytes = 32 * self.numbers

    def add(self, factors: Tensor) -> None:
        self.tensors = self.tensors or [factors.new_zeros(self._width, self._width)]
        add_outer_products(self.tensors[0], factors)

    def finish(self) -> None:
        (covariance,) = self.tensors
        is_slow = covariance.is_cpu and self._width > _WIDE
        vectors = torch.linalg.eigh(covariance if is_slow else in_float64(covariance), "U")[1]
        self.tensors = [vectors.to(covariance)]

    def rotate(self, rows: Tensor, back: bool) -> Tensor:
        """Return the coordinates of `rows` ``[..., width]`` in the basis, or turn them `back`."""
        vectors = self.tensors[0].to(rows.device)
        return rows @ (vectors.T if back else vectors)


class LeadingBasis(Eigenbasis):
    """The leading eigenvectors, by Nyström's method, and axes near the plain ones for the rest.

    It is a product of reflections, one for each eigenvector, so its size is linear in the width.
    """

    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.numbers = 2 * width * _LEADING
        self.work_bytes = 32 * self.numbers

    def add(self, factors: Tensor) -> None:
        if not self.tensors:
            probes = torch.randn(self._width, _LEADING, generator=generator(0, "nystrom"))
            self.tensors = [probes.to(factors), factors.new_zeros(probes.shape)]
        probes, images = self.tensors
        images.addmm_(factors.T, factors @ probes)

    def finish(self) -> None:
        like, (probes, images) = self.tensors[0], map(in_float64, self.tensors)
        span, triangle = torch.linalg.qr(images)
        core = (
            triangle @ torch.linalg.pinv(probes.T @ images, rtol=1e-6, hermitian=True) @ triangle.T
        )
        vectors = span @ torch.linalg.eigh(core)[1].flip(1)
        # The reflections' product is I − V T Vᵀ, where T is the inverse of this triangle.
        reflections = torch.geqrf(vectors)[0].tril_(-1).fill_diagonal_(1)
        gram = (reflections.T @ reflections).triu_()
        gram.diagonal().div_(2)
        weighted = torch.linalg.solve_triangular(gram, reflections, upper=True, left=False)
        self.tensors = [weighted.to(like), reflections.to(like)]

    def rotate(self, rows: Tensor, back: bool) -> Tensor:
        first, second = (x.to(rows.device) for x in self.tensors[:: -1 if back else 1])
        return rows - rows @ first @ second.T


def bases_for(layer: str, shape: tuple[int, int]) -> list[Eigenbasis]:
    """An adapter's gradient is so thin that a dense basis of its wide side would dwarf it."""
    is_adapter = ".lora_" in f".{layer}"
    return [
        LeadingBasis(side) if is_adapter and side > _WIDE else Eigenbasis(side) for side in shape
    ]
