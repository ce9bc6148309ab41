"""The public front of a benchmark. The work is done in the modules that it calls."""

from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Self, cast

import torch
from torch import nn

from tdahub.benchmarks.build.building import build_bundle
from tdahub.benchmarks.core.architecture import ModelFactory
from tdahub.benchmarks.core.devices import usable_device
from tdahub.benchmarks.core.planting import load_built
from tdahub.benchmarks.core.queries import Queries
from tdahub.benchmarks.core.query_pool import draw_queries
from tdahub.benchmarks.core.registry import benchmark_classes, class_for
from tdahub.benchmarks.core.sanity_checks import check_model, freeze_as_built, measure_evidence
from tdahub.benchmarks.core.task import Task
from tdahub.benchmarks.core.user_objects import Own, as_factory
from tdahub.benchmarks.evaluate import evaluation, tuning
from tdahub.benchmarks.explain import explanations
from tdahub.benchmarks.explain.attribution import RANDOM_CHECKPOINT
from tdahub.benchmarks.load.loading import open_benchmark
from tdahub.benchmarks.load.locating import Located, PathLike, locate_built, save_folder
from tdahub.benchmarks.publish import publishing
from tdahub.benchmarks.results import comparison
from tdahub.benchmarks.results.result import BenchmarkResult
from tdahub.config.card import Card, CardLike, load_card
from tdahub.data.examples import PlantedExamples
from tdahub.data.sources.references import class_names
from tdahub.errors import ConfigError
from tdahub.metrics.reducers import Reducer
from tdahub.metrics.suite import Metrics
from tdahub.metrics.truth import Truth
from tdahub.store.bundle import CHECKPOINTS, MODEL
from tdahub.store.tensors import load_checkpoint
from tdahub.training.train_fn import TrainFn

Device = str | torch.device
Kwargs = Mapping[str, Any] | None
Evaluator = Callable[[Any, Any], float]


class Benchmark:
    """A trained model, its data, and the truth that attributions are scored against.

    Get one from `load_pretrained`, `from_config` or `train`. On this class they return the
    subclass of the card's task; on a subclass they refuse any other task.

    Attributes
    ----------
    config, task, path, fingerprint, device
        The card, its task's name, the bundle's folder, the hash that two results must share to
        be compared, and where models run.
    repo_id, commit
        Where the bundle was published; None for a local build.
    """

    _rules: ClassVar[type[Task[Any]]]

    def __init_subclass__(cls, rules: type[Task[Any]] | None = None) -> None:
        if rules:
            cls._rules = rules
            benchmark_classes[str(rules.name)] = cls

    def __init__(
        self,
        located: Located,
        device: Device = "cpu",
        *,
        offline: bool = False,
        token: str | None = None,
        model: nn.Module | ModelFactory | None = None,
    ) -> None:
        self._bundle, self._offline = located.bundle, offline
        self._task = self._rules(located.bundle.card)
        self.config = self._task.card
        self.task = self.config.task
        self.path = located.bundle.path
        self.fingerprint = located.bundle.fingerprint
        self.repo_id, self.commit = located.repo_id, located.commit
        self.device = usable_device(device)
        self._built = load_built(
            self._task, located.bundle, offline=offline, token=token, model=as_factory(model)
        )

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.config.id}, fingerprint {self.fingerprint[:12]}>"

    @classmethod
    def load_pretrained(
        cls,
        bench_id: PathLike,
        cache_dir: PathLike | None = None,
        device: Device = "cpu",
        offline: bool = False,
        *,
        revision: str | None = None,
        token: str | None = None,
        model: nn.Module | ModelFactory | None = None,
        evaluator: Evaluator | None = None,
    ) -> Self:
        """Load and verify a bundle folder, a Hub repo (``org/name@v2``) or a built-in name.

        A built-in name means the repo in ``TDAHUB_NAMESPACE`` if that is set, and is otherwise
        built from its card, once. `model` is the architecture of a bundle that names none
        registered here. `evaluator` is the model of an in-context benchmark.
        """
        source: dict[str, Any] = {"cache_dir": cache_dir, "revision": revision, "token": token}
        bench = open_benchmark(bench_id, cls, device, offline=offline, model=model, **source)
        bench._attach(evaluator)
        _ = bench.model  # an architecture that is missing or has changed is refused at once
        return cast(Self, bench)

    @classmethod
    def from_config(cls, config: CardLike, *, device: Device = "cpu") -> Self:
        """Load the bundle that `config` built, else its ``repo_id``. This never trains.

        One that was built from your own objects has no such card: use `load_pretrained`.
        """
        card = load_card(config)
        bench = class_for(card, cls)(locate_built(card), device)
        bench._attach(None, card)
        return cast(Self, bench)

    @classmethod
    def train(
        cls,
        config: CardLike,
        *,
        device: Device = "cpu",
        use_pid: bool = False,
        sealed_dir: PathLike | None = None,
        model: ModelFactory | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        train_fn: TrainFn | None = None,
        evaluator: Evaluator | None = None,
    ) -> Self:
        """Build `config`, a dict or a YAML file, in ``<bench_save_dir>/<id>``.

        The same config again resumes the build or returns its bundle; another never overwrites
        it. `use_pid` appends the process id to the folder's name. `sealed_dir` is where an LDS
        card's sealed subsets go.

        Your own objects replace the card's: ``model()`` makes a fresh module, the data sets hold
        ``(input, label)`` pairs, and ``train_fn(model, dataset, seed)`` trains in place.
        `evaluator` gives the outcomes of an in-context benchmark.
        """
        given = {"train": train_dataset, "eval": eval_dataset}
        own = Own(model, {role: rows for role, rows in given.items() if rows is not None}, train_fn)
        card = own.card(config)
        kind = class_for(card, cls)
        if kind._rules.trains:
            _refuse_evaluator(evaluator, card)
        options = {"sealed_dir": sealed_dir, "evaluator": evaluator}
        folder = save_folder(card, use_pid)
        bundle = build_bundle(card, folder, device=device, options=options, own=own)
        bench = kind(Located(bundle), device, model=model)
        bench._attach(evaluator, card, training=True)
        return cast(Self, bench)

    @classmethod
    def train_and_push_to_hub(
        cls,
        config: CardLike,
        *,
        repo_id: str | None = None,
        version: str | None = None,
        private: bool | None = None,
        token: str | None = None,
        device: Device = "cpu",
        use_pid: bool = False,
        **options: Any,
    ) -> Self:
        """Check the right to write to `repo_id`, `train` with `options`, and `push_to_hub`."""
        bench = publishing.train_and_push_to_hub(
            cls, config, repo_id=repo_id, version=version, private=private, token=token,
            device=device, use_pid=use_pid, **options,
        )  # fmt: skip
        return cast(Self, bench)

    @classmethod
    def explain(
        cls,
        config: "Benchmark | CardLike",
        explainer_cls: type,
        expl_kwargs: Kwargs = None,
        batch_size: int | None = None,
        *,
        cache_dir: PathLike | None = None,
        device: Device = "cpu",
        max_eval_n: int | None = 1000,
        eval_seed: int = 42,
        split: str = "test",
        repeats: int = 1,
        seed: int = 0,
    ) -> Path:
        """Cache the attributions for a card, an id or a benchmark, and return the entry."""
        return explanations.explain(
            cls, config, explainer_cls, expl_kwargs, batch_size, cache_dir=cache_dir, device=device,
            max_eval_n=max_eval_n, eval_seed=eval_seed, split=split, repeats=repeats, seed=seed,
        )  # fmt: skip

    @classmethod
    def explain_and_push_to_hub(
        cls,
        config: "Benchmark | CardLike",
        explainer_cls: type,
        expl_kwargs: Kwargs = None,
        batch_size: int | None = None,
        *,
        repo_id: str,
        **options: Any,
    ) -> Any:
        """`explain`, with the same `options`, then publish the entry in `repo_id`."""
        return explanations.explain_and_push_to_hub(
            cls, config, explainer_cls, expl_kwargs, batch_size, repo_id=repo_id, **options
        )

    def push_to_hub(
        self,
        repo_id: str,
        *,
        version: str | None = None,
        private: bool | None = None,
        token: str | None = None,
    ) -> str:
        """Publish the bundle as one commit, tagged `version` or the next vN; return its sha."""
        return publishing.push_to_hub(self, repo_id, version=version, private=private, token=token)

    def evaluate(
        self,
        explainer_cls: type,
        expl_kwargs: Kwargs = None,
        batch_size: int | None = None,
        max_eval_n: int | None = 1000,
        eval_seed: int = 42,
        cache_dir: PathLike | None = None,
        use_cached_expl: bool = False,
        *,
        metrics: Metrics = None,
        repeats: int = 1,
        reducer: Reducer = "mean",
        split: str = "test",
        seed: int = 0,
        explanations_repo: str | None = None,
    ) -> BenchmarkResult:
        """Run an explainer on the `queries` and score it, block by block.

        With `cache_dir` the attributions are kept, and with `use_cached_expl` or
        `explanations_repo` they are read and not computed. `metrics` add to the task's own.
        Each of the `repeats` runs under its own seed and is scored on its own.
        """
        options = evaluation.Options(
            batch_size, max_eval_n, eval_seed, cache_dir, use_cached_expl, metrics=metrics,
            repeats=repeats, reducer=reducer, split=split, seed=seed,
            explanations_repo=explanations_repo,
        )  # fmt: skip
        method = evaluation.as_method(explainer_cls, expl_kwargs, batch_size)
        return evaluation.run(self, method, options)

    def score(
        self,
        attributions: Any,
        max_eval_n: int | None = 1000,
        eval_seed: int = 42,
        *,
        metrics: Metrics = None,
        split: str = "test",
        query_ids: Any = None,
    ) -> BenchmarkResult:
        """Score ``[Q, N]`` attributions: a tensor, an array, or a .safetensors or .npz file.

        Rows are matched to the `queries` by `query_ids` where those are given, else by order.
        """
        return evaluation.score(
            self, attributions, max_eval_n, eval_seed, metrics=metrics, split=split,
            query_ids=query_ids,
        )  # fmt: skip

    def compare(self, explainers: Mapping[str, Any], **options: Any) -> comparison.Comparison:
        """`evaluate` each ``name: (explainer_cls, expl_kwargs)`` with `options`, and rank them."""
        return comparison.compare(self, explainers, **options)

    def tune(
        self, explainer_cls: type, grid: tuning.Grid, expl_kwargs: Kwargs = None, **options: Any
    ) -> BenchmarkResult:
        """Pick the best arguments in `grid` on the tune split, and report them on test."""
        return tuning.tune(self, explainer_cls, grid, expl_kwargs, **options)

    def queries(
        self, max_eval_n: int | None = 1000, eval_seed: int = 42, *, split: str = "test"
    ) -> Queries:
        """Return up to `max_eval_n` queries (None: all). Fewer are always a prefix of more."""
        return draw_queries(self._task, self._built, max_eval_n, eval_seed, split)

    def ground_truth(self, queries: Queries) -> Truth:
        """Return the truth for `queries`, or None where the task has none."""
        return self._task.ground_truth(self._built, queries)

    def sanity_check(self) -> dict[str, float]:
        """Measure the model's accuracies, and whether it learnt what was planted."""
        return measure_evidence(self._task, self.model, self._built.data, self._built.truth)

    @cached_property
    def model(self) -> nn.Module:
        """The trained model, in eval mode. Explainers get their own, so changes do not count."""
        return self._model_at(self.checkpoints[-1])

    @property
    def checkpoints(self) -> list[Path]:
        """The checkpoints' files, the trained model last."""
        return self._bundle.checkpoints

    @property
    def train_dataset(self) -> PlantedExamples:
        """``(input, label)`` as trained on; its ``transform_indices`` are the changed rows."""
        return self._built.data.train

    @property
    def eval_dataset(self) -> PlantedExamples:
        """``(input, label)`` that queries are drawn from, with the task's changes in place."""
        return self._built.data.eval

    @property
    def class_names(self) -> list[str] | None:
        """The label in the data that each class number stands for; None if those were numbers."""
        return class_names(self._bundle)

    @property
    def tokenizer(self) -> Any:
        """The tokenizer of a text model; None for any other."""
        return self._built.architecture.tokenizer

    def _attach(
        self, evaluator: Evaluator | None, card: Card | None = None, *, training: bool = False
    ) -> None:
        """Take what no bundle holds: an evaluator, and the `card` as its user wrote it."""
        _refuse_evaluator(evaluator, self.config)

    def _explainer_model(self, randomized: bool = False) -> nn.Module:
        path = self._bundle.file(RANDOM_CHECKPOINT) if randomized else self.checkpoints[-1]
        return self._model_at(path)

    def _weights_hash(self, randomized: bool = False) -> str:
        weights = self._bundle.hash_of("random" if randomized else CHECKPOINTS)
        return weights + self._bundle.hash_of(MODEL) if self._bundle.files_in(MODEL) else weights

    def _model_at(self, checkpoint: Path) -> nn.Module:
        with torch.inference_mode(False):
            model = self._built.architecture.blank(checkpoint)
            load_checkpoint(model, checkpoint)
            freeze_as_built(model, self._built)
            if checkpoint == self.checkpoints[-1]:
                check_model(model.eval(), self._built)
            return model.to(self.device).eval()

    def _training_hash(self) -> str:
        return self.train_dataset.content_hash()


def _refuse_evaluator(evaluator: Evaluator | None, card: Card) -> None:
    if evaluator is not None:
        raise ConfigError(f"{card.id} has a model of its own. evaluator= is for in-context tasks.")
