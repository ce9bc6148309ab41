"""TensorSketch (Pham and Pagh, 2013): a random projection that applies to factors directly."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tdahub._randomness import generator
from tdahub.gradients.blocks import Blocks, dense_parts, is_rank_one
from tdahub.gradients.tokens import Term, Tokens

_TOKENS = 128  # transformed at once
_Hash = tuple[Tensor, Tensor]  # buckets and signs


class Sketch:
    """Adds entry ``(o, i)`` of a block, with a random sign, to coordinate ``h(o) + h(i)``.

    For an outer product that is a circular convolution, which costs one FFT a factor.
    """

    def __init__(
        self, shapes: Sequence[tuple[int, int]], size: int, seed: int, device: torch.device
    ) -> None:
        random = generator(seed, "sketch")

        def draw(length: int) -> tuple[Tensor, Tensor]:
            # Buckets are dealt out evenly, so two entries of a short factor never share one.
            rounds = [torch.randperm(size, generator=random) for _ in range(-(-length // size))]
            signs = torch.randint(2, (length,), generator=random) * 2 - 1
            return torch.cat(rounds)[:length].to(device), signs.to(device)

        self._size = size
        self._hashes = [(draw(height), draw(width)) for height, width in shapes]

    def __call__(self, gradients: Blocks) -> Tensor:
        """Return ``[B, size]``."""
        features = gradients.new_zeros(len(gradients), self._size)
        spectra: list[Tensor] = []
        for block, (rows, columns) in zip(gradients.blocks, self._hashes, strict=True):
            if isinstance(block, Tokens):
                for term in block.terms:
                    spectra = [sum(spectra, self._spectra(term, rows, columns))]
                continue
            if is_rank_one(block):
                left = torch.fft.rfft(self._count(block.left[:, 0], *rows))
                product = left.mul_(torch.fft.rfft(self._count(block.right[:, 0], *columns)))
                spectra = [product.add_(spectra[0]) if spectra else product]
                continue
            buckets = (rows[0][:, None] + columns[0]).flatten() % self._size
            signs = (rows[1][:, None] * columns[1]).flatten()
            for part, matrices in dense_parts(block):
                features[part] += self._count(matrices.flatten(1), buckets, signs)
        return features.add_(torch.fft.irfft(spectra[0], self._size)) if spectra else features

    def _spectra(self, term: Term, rows: _Hash, columns: _Hash) -> Tensor:
        """Return the Fourier transform of each example's sketch, summed over its tokens."""
        total = term.right.new_zeros(len(term.counts), self._size // 2 + 1, 2)
        for start in range(0, len(term.right), _TOKENS):
            part = slice(start, start + _TOKENS)
            left, right = term.left[part], term.right[part]
            if term.one_hot:
                counts = self._count(right.new_ones(len(left), 1), *(x[left, None] for x in rows))
            else:
                counts = self._count(left, *rows)
            product = torch.fft.rfft(counts).mul_(torch.fft.rfft(self._count(right, *columns)))
            total.index_add_(0, term.owners[part], torch.view_as_real(product))
        return torch.view_as_complex(total)

    def _count(self, values: Tensor, buckets: Tensor, signs: Tensor) -> Tensor:
        counts = values.new_zeros(len(values), self._size)
        return counts.scatter_add_(1, buckets.expand_as(values), values * signs.to(values))
