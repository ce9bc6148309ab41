"""A method's passes over a benchmark's queries."""

import copy
import time
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import cached_property, partial
from numbers import Integral
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from tdahub.benchmarks.core.loaded import LoadedBenchmark
from tdahub.benchmarks.core.method import Method
from tdahub.benchmarks.core.passes import Pass, explaining
from tdahub.benchmarks.core.provenance import described
from tdahub.benchmarks.core.rows import Queries
from tdahub.benchmarks.core.stages import retrainer
from tdahub.data.text.padding import collate
from tdahub.errors import ConfigError, ExplainerError
from tdahub.explainers.construct import keywords, make_explainer
from tdahub.explainers.indexed import IndexedExplainer
from tdahub.gradients.caveats import collecting_caveats
from tdahub.metrics.blocks import reblock
from tdahub.store.explanations import storing
from tdahub.store.manifest import hash_json
from tdahub.store.tensors import load_checkpoint
from tdahub.training.predict import predict
from tdahub.training.retraining import Retraining
from tdahub.training.trainer import Trainer

SPEED_ONLY = ("memory_gb", "index", "workers", "ray")  # of a built-in explainer's arguments


@dataclass
class WarmUp:
    """What an explainer spent on its first query, which is thrown away: most fit only then."""

    seconds: float = 0.0
    models: int = 0  # trained by that query alone
    models_so_far: int = 0


@dataclass(eq=False)
class Attribution:
    """One pass of `method`, in the repeat that has `seed`. Running it fills in the other fields."""

    bench: LoadedBenchmark
    method: Method
    queries: Queries
    seed: int
    kind: Pass
    warm_up: WarmUp = field(default_factory=WarmUp)
    caveats: list[str] = field(default_factory=list)  # the explainer's own
    computed_in_full: bool = False  # so that its cost is the method's
    ignores_batch_size: bool = False  # as the explainer sets the size of its blocks itself
    stored_bytes: int = 0  # what the explainer kept on disk, at the end

    @property
    def models_trained(self) -> int:
        """Those of a run without the warm-up, whether the explainer trains once or at each call."""
        warm = self.warm_up
        return max(warm.models_so_far, self.trainer.models_trained - warm.models)

    @cached_property
    def trainer(self) -> Trainer:
        return Trainer(self._retraining, self.bench.card.seed, self.bench.workers)

    def _retraining(self) -> Retraining:
        if not self.kind.trained:
            raise ConfigError("Random weights were never trained, so there is no run to repeat.")
        return self.bench.once(retrainer).retraining

    def _row_fit(self) -> dict[str, Tensor]:
        if not self.kind.trained or not self.bench.bundle.checkpoints:
            raise ExplainerError("A row's margin and loss are those of a trained model.")
        return self.bench.once(_row_fit)

    def explainer(self) -> Any:
        """Make the explainer, with its own model and data that does not show what was planted."""
        bench, method, task = self.bench, self.method, self.bench.task
        seed, paths = self.kind.seed(self.seed), self.kind.checkpoints(bench.bundle)
        offered = {
            "measurement": task.measurement(bench.objective),
            "objective": bench.objective.given,
            "seed": seed,
            "device": str(bench.device),
            "training": bench.card.training,
            "offline": bench.offline,
            "trainer": self.trainer,
            "fresh_runs": task.fresh_runs,
            "row_fit": self._row_fit,
            **task.offered(bench),
        }
        if method.untrained:
            paths = [method.untrained]
            offered = {name: offered[name] for name in offered.keys() - {"trainer", "ensemble"}}
        if (tokenizer := bench.architecture.tokenizer) is not None:
            offered["collate_fn"] = partial(collate, pad_id=tokenizer.pad_token_id)
            if "tokenizer" in keywords(method.cls)[0]:
                offered["tokenizer"] = copy.deepcopy(tokenizer)
        model = task.model(bench, paths) if method.use_model else nn.Module()
        with explaining(seed, bench.device):
            return make_explainer(
                method.cls,
                self.kind.arguments(_kwargs_under(seed, method) | self._own_index(), bench.bundle),
                model=model,
                train_dataset=bench.data.train.plain(),
                checkpoints=[str(path) for path in paths],
                checkpoints_load_func=load_checkpoint,
                offered=offered,
            )

    def _own_index(self) -> dict[str, Path]:
        """An index is of one model, seed and temperature, so each gets a folder inside `index`."""
        given, cls = described(self.method.kwargs), self.method.cls
        if not (given.get("index") and isinstance(cls, type) and issubclass(cls, IndexedExplainer)):
            return {}
        deciding = {name: given[name] for name in given.keys() - {"damping", *SPEED_ONLY}}
        name = hash_json([self.bench.bundle.fingerprint, self.kind.seed(self.seed), deciding])[:12]
        return {"index": Path((self.method.kwargs or {})["index"]) / f"{self.bench.card.id}-{name}"}

    def _damped_anew(self) -> Any:
        """Return the explainer that ran this pass under another damping, if there is one."""
        explainer = (self.method.fitted or {}).get((self.kind.kind, self.kind.seed(self.seed)))
        if explainer is not None:
            explainer.set_damping((self.method.kwargs or {})["damping"])
        return explainer

    def blocks(self, start: int = 0) -> Iterator[Tensor]:
        """Yield consecutive ``[B, N]`` blocks on the CPU, from the query in row `start` on."""
        self.computed_in_full = start == 0
        queries, seed = self.queries[start:], self.kind.seed(self.seed)
        started = time.perf_counter()
        with collecting_caveats(self.caveats):
            explainer = self._damped_anew() or self.explainer()
        if self.method.fitted is not None:
            self.method.fitted[self.kind.kind, seed] = explainer
        self.ignores_batch_size = self.kind.ignores_batch_size(explainer)
        blocks = partial(self.kind.blocks, explainer, self.method, self.bench, seed=seed)
        if self.method.warms_up and self.kind.has_queries:
            before, warm = self.trainer.models_trained, self.warm_up
            with collecting_caveats(None):
                list(blocks(queries[:1]))
            warm.seconds = time.perf_counter() - started
            warm.models_so_far = self.trainer.models_trained
            warm.models = warm.models_so_far - before
        remaining = blocks(queries)
        with closing(remaining):
            while True:
                # Block by block, since another pass may run in between.
                with collecting_caveats(self.caveats):
                    block = next(remaining, None)
                if block is None:
                    self.stored_bytes = getattr(explainer, "stored_bytes", 0)
                    return
                yield block


def _row_fit(bench: LoadedBenchmark) -> dict[str, Tensor]:
    train, objective = bench.data.train, bench.objective
    outputs, targets = predict(bench.model(), train, objective), train.labels
    measurement = bench.task.measurement(objective)
    margin = objective.outcomes(outputs[None, None], targets, measurement)[0, 0]
    return {"margin": margin, "loss": objective.row_losses(outputs, targets)}


def passes_of(
    bench: LoadedBenchmark, method: Method, queries: Queries, seed: int
) -> list[Attribution]:
    """Return the passes of the repeat that has `seed`."""
    return [Attribution(bench, method, queries, seed, kind) for kind in bench.task.passes]


def in_step(
    sources: Iterable[Iterator[Tensor]], runs: Sequence[slice]
) -> Generator[Tensor, None, None]:
    """Yield the rows of each of `runs`: ``[B, N]`` from one pass, and stacked from several."""
    with ExitStack() as stack:
        passes = []
        for source in sources:
            # If a metric fails, the pass must still let go of its locks and its progress bar.
            if isinstance(source, Generator):
                stack.callback(source.close)
            passes.append(reblock(source, runs))
        for blocks in zip(*passes, strict=True):
            yield blocks[0] if len(blocks) == 1 else torch.stack(blocks)


def _kwargs_under(seed: int, method: Method) -> dict[str, Any]:
    """Keep the user's arguments from making a repeat, or the random pass, a copy of the first."""
    kwargs = dict(method.kwargs or {})
    if seed and isinstance(kwargs.get("seed"), Integral):
        kwargs["seed"] = (int(kwargs["seed"]) + seed) % 2**32
    if seed and isinstance(kwargs.get("model_id"), str):
        kwargs["model_id"] += f"_seed_{seed}"
    if seed and isinstance(folder := kwargs.get("cache_dir"), str | PathLike):
        own = Path(folder).expanduser() / f"seed_{seed}"
        with storing():
            own.mkdir(parents=True, exist_ok=True)
        kwargs["cache_dir"] = str(own) if isinstance(folder, str) else own
    return kwargs
