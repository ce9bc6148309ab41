"""How many rows go through the model at once, and what is kept, within a budget of memory."""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from tdahub.gradients.batch import GradientBatch, join
from tdahub.gradients.budget import FEWER_LAYERS, RELEASE_BYTES, Budget, release_freed
from tdahub.gradients.factors import Matrices
from tdahub.gradients.network import Network
from tdahub.gradients.passes import Use

_CPU_PASS_BYTES = 2**29  # beyond which a pass on a CPU is no quicker
_CHUNK_ROWS = 256  # enough to repay what each chunk of training gradients costs its reader

Chunk = tuple[Tensor, GradientBatch]  # some rows' indices, and their gradients


class Cost(NamedTuple):
    """Bytes for each row, each token and each token of an answer. A tensor is one token."""

    row: float
    token: float
    answer: float

    def of(self, sizes: Tensor) -> Tensor:
        """Return ``[B]`` from the rows' `sizes` ``[B, 2]``."""
        return self.row + sizes[:, 0].double() * self.token + sizes[:, 1].double() * self.answer


def _cost_of(matrices: Matrices, network: Network) -> Cost:
    """Return the size of one layer's gradients, from those of the network's sample."""
    rows, item = len(network.sample_targets), network.dtype.itemsize
    if isinstance(matrices, Tensor):
        return Cost(matrices.nbytes / rows, 0, 0)
    is_head = network.by_token and matrices.height == network.sample_outputs[0].numel()
    row = token = answer = 0
    for term in matrices.terms:
        size = item * matrices.shape[2] + (8 if term.one_hot else item * matrices.height)
        if is_head and not term.one_hot:
            answer += size
        elif network.by_token or (max(term.counts) > 1 and network.sample_tokens > rows):
            token += size
        else:
            row += size * max(term.counts)
    return Cost(row, token, answer)


class Plan:
    """Measures the `gradients` and `uses` of the network's sample, whose graph `saved` some bytes.

    Three eighths of the budget are for a pass and a chunk of training gradients, and an eighth is
    for the queries. They also get what is left of the half that is for keeping things.

    Attributes
    ----------
    held, kept : int
        The bytes that a method has set aside, and those of kept gradients and frozen outputs.
    per_row : int
        The bytes that a method makes of each gradient that it is given.
    row_bytes, largest_layer_bytes : int
        The mean size of a training row's gradient, and of its largest layer.
    """

    def __init__(
        self,
        network: Network,
        budget: Budget,
        batch_size: int,
        gradients: Mapping[str, Matrices],
        uses: list[Use],
        saved: int,
    ) -> None:
        self._network, self.budget, self._batch_size = network, budget, batch_size
        self.held = self.kept = self.per_row = 0
        tokens = network.sample_tokens
        item, classes = network.dtype.itemsize, network.sample_outputs[0].numel()
        layers = [_cost_of(matrices, network) for matrices in gradients.values()]
        whole = Cost(*map(sum, zip(*layers, strict=True)))
        mean_sizes = network.row_sizes.double().mean(0, keepdim=True)
        self.row_bytes = int(whole.of(mean_sizes))
        self.largest_layer_bytes = max(int(layer.of(mean_sizes)) for layer in layers)
        # The head runs on one row of all the answers' tokens, and is counted with those.
        outputs = sum(use.output_bytes for use in uses if len(use.arguments["input"]) > 1)
        # A token has the graph, with room to work in, and the gradients at the layers' outputs.
        # An answer's token has its logits, their probabilities and the gradient at the head.
        self._pass = Cost(
            2 * whole.row,
            (1.5 * saved + outputs) / tokens + whole.token,
            3 * item * classes * network.by_token,
        )
        inputs = sum(use.arguments["input"].nbytes for use in uses) // tokens
        self._most_tokens = network.pass_tokens(inputs)
        self._pass_bytes = budget.bytes / 4
        if network.device.type == "cpu":
            self._pass_bytes = min(self._pass_bytes, _CPU_PASS_BYTES)
        self.require(network.row_sizes)

    def require(self, sizes: Tensor) -> None:
        """Refuse rows of these `sizes` if one of them is too large for a pass of its own."""
        if len(sizes):
            what, advice = "one example's gradient", FEWER_LAYERS
            if (tokens := int(sizes[:, 0].max())) > 1:
                what, advice = f"one text of {tokens:,} tokens", f"truncate the texts, or {advice}"
            self.budget.require(float(self._pass.of(sizes).max()), what, advice)

    @property
    def spare(self) -> float:
        """The bytes that may yet be kept."""
        return max(self.budget.bytes / 2 - self.held - self.kept, 0)

    @property
    def query_bytes(self) -> float:
        return self.budget.bytes / 8 + self.spare

    def keeps(self, size: float) -> bool:
        """Set `size` bytes aside, if that leaves all that is kept within a quarter."""
        fits = size <= min(self.spare, self.budget.bytes / 4 - self.kept)
        self.kept += int(size) if fits else 0
        return fits

    def passes(self, sizes: Tensor, room: float, per_row: float) -> list[slice]:
        """Cut rows into passes, whose gradients fit in `room` with `per_row` more bytes each."""
        limit = self._pass_bytes
        cost = self._pass._replace(token=max(self._pass.token, limit / self._most_tokens))
        most = int(min(self._batch_size, max(1, room / (self.row_bytes + per_row))))
        return self._network.cut(sizes, cost.of(sizes), limit, most)

    def training_passes(self, sizes: Tensor, per_row: float = 0) -> list[slice]:
        return self.passes(sizes, self.budget.bytes / 8, per_row + self.per_row)

    def training_chunks(self, parts: Iterable[Chunk]) -> Iterator[Chunk]:
        """Join passes into chunks. The larger they are, the less often queries are expanded."""
        room = self.budget.bytes * 3 / 8 - self._pass_bytes
        return joined(parts, room, self.per_row, _CHUNK_ROWS)


def joined(parts: Iterable[Chunk], room: float, per_row: float, enough: float) -> Iterator[Chunk]:
    """Join consecutive `parts` until they have `enough` rows, or one more would not fit."""
    waiting: list[Chunk] = []
    size = rows = 0.0

    def emptied() -> Chunk:
        indices, batches = zip(*waiting, strict=True)
        waiting.clear()
        return torch.cat(indices), join(batches)

    for part in parts:
        waiting.append(part)
        added = part[1].nbytes + per_row * len(part[1])
        size, rows = size + added, rows + len(part[1])
        del part  # so that nothing here holds it once it is joined
        if rows >= enough or size + added > room:
            yield emptied()
            if size > RELEASE_BYTES:
                release_freed()
            size = rows = 0
    if waiting:
        yield emptied()
