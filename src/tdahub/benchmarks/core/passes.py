"""The kinds of pass. A pass is one run of an explainer, and gives one matrix of attributions."""

from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from math import inf
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor

from tdahub._progress import progress
from tdahub._randomness import derive_seed, seeded
from tdahub.benchmarks.core.method import Method
from tdahub.benchmarks.core.rows import Queries
from tdahub.benchmarks.core.stages import Built, Prepared
from tdahub.data.text.examples import TextExamples
from tdahub.errors import ExplainerError, MetricError
from tdahub.metrics.blocks import as_float, as_vector, checked, row_blocks
from tdahub.store.bundle import CHECKPOINTS, Bundle

_Read = Callable[[Any, list[int]], Tensor]
_TOKEN_SCORES = 2**27  # that one call of explain_tokens returns, unless one query has more


class Pass:
    """Explains the queries under the trained weights."""

    # In cache keys, so these words never change.
    kind: ClassVar[Any] = "queries"
    # The bundle's folder of weights.
    folder: ClassVar[str] = CHECKPOINTS
    has_queries: ClassVar[bool] = True
    # Whether training gave these weights, so that an explainer may replay it.
    trained: ClassVar[bool] = True
    # What an export asks for, if this is the task's last pass.
    meaning: ClassVar[str] = (
        "attributions[q, n]: how much training on row n raises the measurement of query q"
    )

    def checkpoints(self, bundle: Bundle) -> list[Path]:
        return bundle.files_in(self.folder)

    def seed(self, seed: int) -> int:
        """Return the seed of this pass, in the repeat that has `seed`."""
        return seed

    def arguments(self, kwargs: dict[str, Any], bundle: Bundle) -> dict[str, Any]:
        """Return the user's arguments as this pass gives them to the explainer."""
        return kwargs

    def ignores_batch_size(self, explainer: Any) -> bool:
        return bool(getattr(explainer, "query_block_size", None))

    def width(self, prepared: Prepared) -> int:
        """Return how many attributions a query has."""
        return len(prepared.data.train)

    def to_columns(self, scores: Tensor, built: Built) -> Tensor:
        """Return the attributions that `scores` ``[B, N]`` of whole rows stand for."""
        return scores

    def to_rows(self, attributions: Tensor, built: Built) -> Tensor:
        """Return a score ``[B, N]`` for each training row, for pictures."""
        return attributions

    def blocks(
        self, explainer: Any, method: Method, built: Built, queries: Queries, seed: int
    ) -> Generator[Tensor, None, None]:
        """Yield consecutive, checked ``[B, N]`` blocks on the CPU."""
        size = getattr(explainer, "query_block_size", None) or method.queries_at_once
        call, size, read = self._call(explainer, built, size)
        explain, width = _method_of(explainer, call), self.width(built)
        with progress(f"Explaining with {method.name}", len(queries)) as advance:
            for start in range(0, len(queries), size):
                block = queries[start : start + size]
                ids, arguments = block.ids.tolist(), block.copied_to(built.device)
                # Seeded by block, so that a resumed pass draws what an unbroken one would.
                with explaining(derive_seed(seed, "query", ids[0]), built.device):
                    output = explain(*arguments)
                try:
                    output = read(output, ids)
                except MetricError as error:
                    where = f"{method.name}.{call}, on the batch that starts at query {ids[0]}"
                    raise MetricError(f"{where}: {error}") from error
                # Small copies: the explainer may reuse its tensor, and one large one stays alive.
                for rows in row_blocks(len(ids), width):
                    yield self.to_columns(output[rows].clone(), built)
                del output
                advance(len(ids))

    def _call(self, explainer: Any, built: Built, size: int) -> tuple[str, int, _Read]:
        """Return the method to call, its number of queries, and what checks its output."""
        rows = len(built.data.train)
        return "explain", size, lambda output, ids: checked(output, [len(ids), rows], ids)


class TokenPass(Pass):
    """Explains the queries by each of the ``L`` terms of the training loss, row after row."""

    kind = "tokens"
    meaning = (
        "attributions[q, l]: how much training on token l raises the measurement of query q. The "
        "tokens are those of labels[:, 1:] that are not -100, row after row"
    )

    def width(self, prepared: Prepared) -> int:
        return int(_loss_terms(prepared).count_nonzero())

    def to_columns(self, scores: Tensor, built: Built) -> Tensor:
        """Give each token its row's score. Scores that are by token already stay as they are."""
        counts = built.once(_loss_terms).sum(1)
        return scores.repeat_interleave(counts, 1) if scores.shape[1] == len(counts) else scores

    def to_rows(self, attributions: Tensor, built: Built) -> Tensor:
        """Give each row its highest token's score."""
        counts = built.once(_loss_terms).sum(1).expand(len(attributions), -1)
        return torch.segment_reduce(attributions, "max", lengths=counts, axis=1, initial=-inf)

    def _call(self, explainer: Any, built: Built, size: int) -> tuple[str, int, _Read]:
        if not getattr(explainer, "has_token_scores", False):
            return super()._call(explainer, built, size)
        terms = built.once(_loss_terms)

        def read(output: Any, ids: list[int]) -> Tensor:
            shares, shape = as_float(output), [len(ids), *terms.shape]
            if list(shares.shape) != shape:
                raise MetricError(f"It must return [Q, N, T] = {shape}, not {list(shares.shape)}.")
            if (shares.any(0) & ~terms).any():
                raise MetricError(
                    "It scores a position that has no target. Entry t is the share of the term "
                    "that predicts the target at position t, and must be 0 where that is −100."
                )
            scores = shares[:, terms]
            return checked(scores, scores.shape, ids)

        return "explain_tokens", min(size, max(1, _TOKEN_SCORES // terms.numel())), read


def _loss_terms(prepared: Prepared) -> Tensor:
    assert isinstance(prepared.data.train, TextExamples)
    return prepared.data.train.loss_terms()


class RandomizedPass(Pass):
    """Explains the queries under random weights."""

    kind = "randomized"
    folder = "random"
    trained = False
    meaning = "attributions[0] for the trained model, attributions[1] for the random one"

    def seed(self, seed: int) -> int:
        return derive_seed(seed, "randomized")

    def arguments(self, kwargs: dict[str, Any], bundle: Bundle) -> dict[str, Any]:
        """Trained weights among the arguments would make this pass a copy of the first."""
        paths = [str(path) for path in self.checkpoints(bundle)]
        random = {name: paths for name in ("checkpoints", "ensemble") if kwargs.get(name)}
        return {name: kwargs[name] for name in kwargs if name != "checkpoints_load_func"} | random


class SelfInfluencePass(Pass):
    """Explains each training row by itself, as one ``[1, N]`` block."""

    kind = "self_influence"
    has_queries = False
    meaning = "attributions[0, n]: the attribution of training row n to itself"

    def ignores_batch_size(self, explainer: Any) -> bool:
        """`self_influence` is always given one. The built-in methods prefer their own size."""
        owner = getattr(_method_of(explainer, "self_influence"), "__module__", "")
        return owner.startswith("tdahub.") and super().ignores_batch_size(explainer)

    def blocks(
        self, explainer: Any, method: Method, built: Built, queries: Queries, seed: int
    ) -> Generator[Tensor, None, None]:
        with explaining(derive_seed(seed, "self influence"), built.device):
            output = _method_of(explainer, "self_influence")(batch_size=method.queries_at_once)
        values, source = as_vector(output), f"{method.name}.self_influence"
        if values.shape != (n_train := len(built.data.train),):
            raise MetricError(
                f"{source} must have shape [N] = [{n_train}], not {list(values.shape)}."
            )
        if len(faulty := (~values.isfinite()).nonzero()):
            raise MetricError(
                f"{source} is NaN or infinite for training example {int(faulty[0])}. "
                "Attributions must be finite."
            )
        yield values[None].clone()


@contextmanager
def explaining(seed: int, device: torch.device) -> Iterator[None]:
    """Run an explainer's code under `seed`, with gradients on whatever the caller has set."""
    with seeded(seed, device), torch.inference_mode(False), torch.enable_grad():
        yield


def _method_of(explainer: Any, name: str) -> Any:
    if not callable(getattr(explainer, name, None)):
        raise ExplainerError(
            f"{type(explainer).__name__} has no method {name}, which this benchmark needs. "
            "Define it; subclasses of tdahub.Explainer inherit self_influence."
        )
    return getattr(explainer, name)
