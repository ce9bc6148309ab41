"""The kinds of pass. A pass is one run of an explainer, and gives one matrix of attributions."""

from collections.abc import Generator, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor

from tdahub._progress import progress
from tdahub._randomness import derive_seed, seeded
from tdahub.benchmarks.core.method import Method
from tdahub.benchmarks.core.rows import Queries
from tdahub.benchmarks.core.stages import Built
from tdahub.errors import ExplainerError, MetricError
from tdahub.metrics.blocks import as_vector, checked, row_blocks
from tdahub.store.bundle import CHECKPOINTS, Bundle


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

    def blocks(
        self, explainer: Any, method: Method, built: Built, queries: Queries, seed: int
    ) -> Generator[Tensor, None, None]:
        """Yield consecutive, checked ``[B, N]`` blocks on the CPU."""
        explain, n_train = _method_of(explainer, "explain"), len(built.data.train)
        size = getattr(explainer, "query_block_size", None) or method.queries_at_once
        with progress(f"Explaining with {method.name}", len(queries)) as advance:
            for start in range(0, len(queries), size):
                block = queries[start : start + size]
                ids, arguments = block.ids.tolist(), block.copied_to(built.device)
                # Seeded by block, so that a resumed pass draws what an unbroken one would.
                with explaining(derive_seed(seed, "query", ids[0]), built.device):
                    output = explain(*arguments)
                try:
                    output = checked(output, [len(ids), n_train], ids)
                except MetricError as error:
                    where = f"{method.name}.explain, on the batch that starts at query {ids[0]}"
                    raise MetricError(f"{where}: {error}") from error
                # Small copies: the explainer may reuse its tensor, and one large one stays alive.
                for rows in row_blocks(len(ids), n_train):
                    yield output[rows].clone()
                del output
                advance(len(ids))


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
