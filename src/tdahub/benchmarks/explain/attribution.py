"""One pass of an explainer over queries, in checked blocks."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from tdahub._progress import progress
from tdahub._randomness import derive_seed, seeded
from tdahub.benchmarks.core.queries import Queries
from tdahub.data.batches import to_device
from tdahub.data.text.padding import collate
from tdahub.errors import ConfigError, ExplainerError, MetricError
from tdahub.explainers.construct import keywords, make_explainer
from tdahub.metrics.blocks import as_float, checked, row_blocks
from tdahub.store.tensors import load_checkpoint

if TYPE_CHECKING:
    from tdahub.benchmarks.benchmark import Benchmark

RANDOM_CHECKPOINT = "random/model.safetensors"
DEFAULT_BATCH_SIZE = 128


@dataclass(frozen=True)
class Method:
    """An explainer class, its arguments, and how many queries to give it at a time."""

    cls: type
    kwargs: Mapping[str, Any] | None = None
    batch_size: int | None = None

    def __post_init__(self) -> None:
        size = self.batch_size
        if size is not None and (not isinstance(size, Integral) or size < 1):
            raise ConfigError(f"batch_size must be a whole number of 1 or more, not {size!r}.")
        if not callable(self.cls):
            raise ExplainerError(
                f"Give the explainer's class, such as GradDot, not {self.cls!r:.80}. "
                "The benchmark makes the explainer itself."
            )

    @property
    def name(self) -> str:
        return getattr(self.cls, "__name__", repr(self.cls))


def new_explainer(
    bench: "Benchmark", method: Method, seed: int, *, randomized: bool = False
) -> Any:
    """Make the explainer, with its own model and data that does not show what was planted."""
    seed = _pass_seed(seed, randomized)
    offered = {
        "measurement": bench._task.measurement,
        "seed": seed,
        "device": str(bench.device),
        "training": bench.config.training,
        **bench._task.offered(bench._built),
    }
    if (tokenizer := bench._built.architecture.tokenizer) is not None:
        offered["collate_fn"] = partial(collate, pad_id=tokenizer.pad_token_id)
        if "tokenizer" in keywords(method.cls)[0]:
            offered["tokenizer"] = copy.deepcopy(tokenizer)
    paths = [bench._bundle.file(RANDOM_CHECKPOINT)] if randomized else bench.checkpoints
    model = bench._explainer_model(randomized)
    with _explaining(bench, seed):
        return make_explainer(
            method.cls,
            _kwargs_for_pass(method.kwargs or {}, seed, paths[0] if randomized else None),
            model=model,
            train_dataset=bench.train_dataset.plain(),
            checkpoints=[str(path) for path in paths],
            checkpoints_load_func=load_checkpoint,
            offered=offered,
        )


def attribute(
    bench: "Benchmark", method: Method, queries: Queries, seed: int, *, randomized: bool = False
) -> Iterator[Tensor]:
    """Yield consecutive ``[B, N]`` blocks on the CPU; for self-influence, one ``[1, N]``."""
    explainer = new_explainer(bench, method, seed, randomized=randomized)
    seed, n_train = _pass_seed(seed, randomized), len(bench.train_dataset)
    batch_size = int(method.batch_size or DEFAULT_BATCH_SIZE)
    if bench._task.passes == "self_influence":
        with _explaining(bench, derive_seed(seed, "self influence")):
            output = _method_of(explainer, "self_influence")(batch_size=batch_size)
        yield _checked_self_influence(output, method, n_train)
        return
    explain = _method_of(explainer, "explain")
    size = getattr(explainer, "query_block_size", None) or batch_size
    with progress(f"Explaining with {method.name}", len(queries)) as advance:
        for start in range(0, len(queries), size):
            block = queries[start : start + size]
            inputs = to_device(block.inputs, bench.device, copy=True)
            targets = block.targets.to(bench.device, copy=True)
            # Seeded by block, so that a resumed pass draws what an unbroken one would.
            with _explaining(bench, derive_seed(seed, "query", int(block.ids[0]))):
                output = explain(inputs, targets)
            output = _checked_block(output, method, block, n_train)
            # Small copies: the explainer may reuse its tensor, and only one large one stays alive.
            for rows in row_blocks(len(block), n_train):
                yield output[rows].clone()
            del output
            advance(len(block))


def _kwargs_for_pass(
    given: Mapping[str, Any], seed: int, random_weights: Path | None
) -> dict[str, Any]:
    """Keep the user's arguments from making a repeat, or the random pass, a copy of the first."""
    kwargs = dict(given)
    if seed and isinstance(kwargs.get("seed"), Integral):
        kwargs["seed"] = (int(kwargs["seed"]) + seed) % 2**32
    if seed and isinstance(kwargs.get("model_id"), str):
        kwargs["model_id"] += f"_seed_{seed}"
    if seed and isinstance(folder := kwargs.get("cache_dir"), str | PathLike):
        own = Path(folder).expanduser() / f"seed_{seed}"
        own.mkdir(parents=True, exist_ok=True)
        kwargs["cache_dir"] = str(own) if isinstance(folder, str) else own
    if random_weights:
        kwargs.pop("checkpoints_load_func", None)
        kwargs |= {
            name: [str(random_weights)] for name in ("checkpoints", "ensemble") if kwargs.get(name)
        }
    return kwargs


def _pass_seed(seed: int, randomized: bool) -> int:
    return derive_seed(seed, "randomized") if randomized else seed


@contextmanager
def _explaining(bench: "Benchmark", seed: int) -> Iterator[None]:
    with seeded(seed, bench.device), torch.inference_mode(False), torch.enable_grad():
        yield


def _method_of(explainer: Any, name: str) -> Any:
    if not callable(getattr(explainer, name, None)):
        raise ExplainerError(
            f"{type(explainer).__name__} has no method {name}, which this benchmark needs. "
            "Define it; subclasses of tdahub.Explainer inherit self_influence."
        )
    return getattr(explainer, name)


def _checked_block(output: Any, method: Method, block: Queries, n_train: int) -> Tensor:
    ids = block.ids.tolist()
    try:
        return checked(output, [len(ids), n_train], ids)
    except MetricError as error:
        where = f"{method.name}.explain, on the batch that starts at query {ids[0]}"
        raise MetricError(f"{where}: {error}") from error


def _checked_self_influence(output: Any, method: Method, n_train: int) -> Tensor:
    values, source = as_float(output), f"{method.name}.self_influence"
    if values.shape != (n_train,):
        raise MetricError(f"{source} must have shape [N] = [{n_train}], not {list(values.shape)}.")
    if len(faulty := (~values.isfinite()).nonzero()):
        raise MetricError(
            f"{source} is NaN or infinite for training example {int(faulty[0])}. "
            "Attributions must be finite."
        )
    return values[None].clone()
