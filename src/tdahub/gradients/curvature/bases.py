"""An orthogonal basis for one side of a layer, fitted to the covariance of its factors."""

from functools import lru_cache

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
        self.numbers = width * _LEADING
        self.work_bytes = 64 * self.numbers

    def add(self, factors: Tensor) -> None:
        self.tensors = self.tensors or [factors.new_zeros(self._width, _LEADING)]
        self.tensors[0].addmm_(
            factors.T, factors @ _probes(self._width, factors.device, factors.dtype)
        )

    def finish(self) -> None:
        like, images = self.tensors[0], in_float64(self.tensors[0])
        probes = _probes(self._width, images.device, images.dtype)
        span, triangle = torch.linalg.qr(images)
        core = (
            triangle @ torch.linalg.pinv(probes.T @ images, rtol=1e-6, hermitian=True) @ triangle.T
        )
        vectors = span @ torch.linalg.eigh(core)[1].flip(1)
        # The reflections' product is I − V T Vᵀ, where T is the inverse of this triangle.
        reflections = torch.geqrf(vectors)[0].tril_(-1).fill_diagonal_(1)
        gram = (reflections.T @ reflections).triu_()
        gram.diagonal().div_(2)
        self.tensors = [reflections.to(like), torch.linalg.inv(gram).to(like)]

    def rotate(self, rows: Tensor, back: bool) -> Tensor:
        reflections, mixing = (x.to(rows.device) for x in self.tensors)
        return rows - rows @ reflections @ (mixing.T if back else mixing) @ reflections.T


@lru_cache(maxsize=16)
def _probes(width: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    return torch.randn(width, _LEADING, generator=generator(0, "nystrom")).to(device, dtype)


def bases_for(layer: str, shape: tuple[int, int]) -> list[Eigenbasis]:
    """An adapter's gradient is so thin that a dense basis of its wide side would dwarf it."""
    is_adapter = ".lora_" in f".{layer}"
    return [
        LeadingBasis(side) if is_adapter and side > _WIDE else Eigenbasis(side) for side in shape
    ]
