"""The public front of a benchmark. The work is done in the modules that it calls."""

import inspect
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from tdahub.benchmarks import publication
from tdahub.benchmarks.audit import METHODS, Audit, audit
from tdahub.benchmarks.build.builder import build_bundle
from tdahub.benchmarks.core.architecture import ModelFactory
from tdahub.benchmarks.core.loaded import LoadedBenchmark
from tdahub.benchmarks.core.method import Method
from tdahub.benchmarks.core.registry import task_for
from tdahub.benchmarks.core.rows import Draw, Queries
from tdahub.benchmarks.core.stages import BuildOptions
from tdahub.benchmarks.core.user_objects import UserObjects
from tdahub.benchmarks.evaluate import evaluation, grid_search, retraining
from tdahub.benchmarks.evaluate.compare import compare
from tdahub.benchmarks.evaluate.evaluation import Options
from tdahub.benchmarks.explain import explanations
from tdahub.benchmarks.explain.attribution import Attribution, passes_of
from tdahub.benchmarks.explain.explanations import Caching
from tdahub.benchmarks.loader import load
from tdahub.benchmarks.location import Located, PathLike, locate, locate_built, save_folder
from tdahub.config.card import Card, CardLike, load_card
from tdahub.data.examples import Examples
from tdahub.data.stored import class_names
from tdahub.errors import ConfigError
from tdahub.evaluators import ModelEvaluator
from tdahub.hub.versions import Destination
from tdahub.metrics.repeats import Reducer
from tdahub.metrics.suite import Metrics
from tdahub.metrics.truth import Truth
from tdahub.objectives import Objective
from tdahub.results.comparison import Comparison
from tdahub.results.result import BenchmarkResult
from tdahub.store.code_hash import running
from tdahub.store.manifest import MANIFEST
from tdahub.training.devices import usable_device
from tdahub.training.train_fn import TrainFn
from tdahub.training.workers import Workers

Device = str | torch.device
Kwargs = Mapping[str, Any] | None

_classes: dict[str, type["Benchmark"]] = {}  # by task; one from another package has none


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

    def __init_subclass__(cls, task: str | None = None) -> None:
        if task:
            _classes[task] = cls

    def __init__(self, loaded: LoadedBenchmark) -> None:
        self._loaded = loaded
        self.config, self.task, self.device = loaded.card, loaded.card.task, loaded.device
        self.path, self.fingerprint = loaded.bundle.path, loaded.bundle.fingerprint
        self.repo_id, self.commit = loaded.repo_id, loaded.commit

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
        train_fn: TrainFn | None = None,
        evaluator: ModelEvaluator | None = None,
        objective: Objective | str | None = None,
        workers: int | None = None,
        ray: str | None = None,
    ) -> Self:
        """Load and verify a bundle folder, a Hub repo (``org/name@v2``) or a built-in name.

        A built-in name means the repo in ``TDAHUB_NAMESPACE`` if that is set, and is otherwise
        built from its card, once. `model` is the architecture of a bundle that names none
        registered here, and `objective` likewise. `evaluator` is the model of an in-context
        benchmark. To retrain, a bundle that was built with a `train_fn` needs it again. `workers`
        processes retrain, by default one a core, or else the Ray cluster at the address `ray`.
        """
        located = locate(
            bench_id, cache_dir=cache_dir, offline=offline, revision=revision, token=token,
            build_on=usable_device(device), workers=Workers(workers, ray),
        )  # fmt: skip
        user = UserObjects.to_load(
            model, train_fn=train_fn, evaluator=evaluator, objective=objective
        )
        bench = cls._open(located, device, user, workers=Workers(workers, ray))
        _ = bench.model  # an architecture that is missing or has changed is refused at once
        return bench

    @classmethod
    def from_config(cls, config: CardLike, *, device: Device = "cpu") -> Self:
        """Load the bundle that `config` built, else its ``repo_id``. This never trains.

        One that was built from your own objects has no such card: use `load_pretrained`.
        """
        card = load_card(config)
        return cls._serving(card)._open(locate_built(card), device, UserObjects(), card)

    @classmethod
    def train(
        cls,
        config: CardLike,
        *,
        device: Device = "cpu",
        use_pid: bool = False,
        sealed_dir: PathLike | None = None,
        model: nn.Module | ModelFactory | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        train_fn: TrainFn | None = None,
        checkpoints: PathLike | Iterable[PathLike] | None = None,
        evaluator: ModelEvaluator | None = None,
        objective: Objective | str | None = None,
        workers: int | None = None,
        ray: str | None = None,
    ) -> Self:
        """Build `config`, a dict or a YAML file, in ``<bench_save_dir>/<id>``.

        The same config again resumes the build or returns its bundle; another never overwrites
        it. `use_pid` appends the process id to the folder's name. `sealed_dir` is where a
        card's sealed truth goes.

        Your own objects replace the card's: ``model()`` makes a fresh module, the data sets hold
        inputs and labels, and ``train_fn(model, dataset, seed)`` trains in place. `checkpoints`,
        oldest first, are those of a model that is trained already, and are not trained again.
        `objective` says what is trained on and measured. `evaluator` gives the outcomes of an
        in-context benchmark. `workers` and `ray` are as in `load_pretrained`.
        """
        with running(None if isinstance(model, nn.Module) else model, train_fn):
            user = UserObjects.to_build(
                model=model, train_dataset=train_dataset, eval_dataset=eval_dataset,
                train_fn=train_fn, checkpoints=checkpoints, evaluator=evaluator,
                objective=objective,
            )  # fmt: skip
            card = user.card(config)
            serving, team = cls._serving(card), Workers(workers, ray)
            options = BuildOptions(save_folder(card, use_pid), device, sealed_dir, team)
            was_built = (options.destination / MANIFEST).exists()
            located = Located(build_bundle(card, options, user))
            bench = serving._open(located, device, user, card, team)
            if was_built:
                bench._loaded.require_same_training()
        bench._loaded.task.check_reuse(bench._loaded)
        return bench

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
        inspect.signature(cls.train).bind(config, **options)
        objects = {
            name: options[name] for name in options.keys() - {"sealed_dir", "workers", "ray"}
        }
        card = UserObjects.to_build(**objects).card(config)
        if not (repo_id := repo_id or card.repo_id):
            raise ConfigError(f"Where is {card.id} to go? Pass repo_id, or put one in its card.")
        # What is wrong with the request itself should not leave an empty repo behind.
        folder, serving = save_folder(card, use_pid), cls._serving(card)
        task_for(card)
        usable_device(device)
        destination = Destination(repo_id, version, private, token)
        repo = publication.reserve(card, folder, destination)
        bench = serving.train(config, device=device, use_pid=use_pid, **options)
        bench.commit = publication.push_built(bench._loaded.bundle, repo, destination)
        bench.repo_id = repo.id
        return bench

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
        options = Options(Draw(max_eval_n, eval_seed, split), repeats=repeats, seed=seed)
        method = Method(explainer_cls, expl_kwargs, batch_size)
        return explanations.explain(cls._passes(config, device, method, options), cache_dir)

    @classmethod
    def explain_and_push_to_hub(
        cls,
        config: "Benchmark | CardLike",
        explainer_cls: type,
        expl_kwargs: Kwargs = None,
        batch_size: int | None = None,
        *,
        repo_id: str,
        version: str | None = None,
        private: bool | None = None,
        token: str | None = None,
        cache_dir: PathLike | None = None,
        device: Device = "cpu",
        **options: Any,
    ) -> Path:
        """`explain`, with the same `options`, then publish the entry in `repo_id`."""
        inspect.signature(cls.explain).bind(config, explainer_cls, **options)
        method = Method(explainer_cls, expl_kwargs, batch_size)
        passes = cls._passes(config, device, method, Options.named("explain", **options))
        destination = Destination(repo_id, version, private, token)
        return explanations.explain(passes, cache_dir, destination)

    def push_to_hub(
        self,
        repo_id: str,
        *,
        version: str | None = None,
        private: bool | None = None,
        token: str | None = None,
    ) -> str:
        """Publish the bundle as one commit, tagged `version` or the next vN; return its sha."""
        return publication.push_bundle(self.path, Destination(repo_id, version, private, token))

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
        options = Options(
            Draw(max_eval_n, eval_seed, split),
            Caching(cache_dir, use_cached_expl, explanations_repo),
            batch_size, metrics, repeats, reducer, seed,
        )  # fmt: skip
        method = Method(explainer_cls, expl_kwargs, batch_size)
        return evaluation.run(loaded_of(self), method, options)

    def score(
        self,
        attributions: Any,
        max_eval_n: int | None = 1000,
        eval_seed: int = 42,
        *,
        metrics: Metrics = None,
        split: str = "test",
        query_ids: Any = None,
        negate: bool | None = None,
    ) -> BenchmarkResult:
        """Score ``[Q, N]`` attributions: a tensor, an array, a data frame, or a file of one.

        Rows are matched to the `queries` by `query_ids` where those are given, else by order.
        A score folder of bergson or kronfluence needs the ids, or the name of their order:
        "eval_dataset" or "queries". `negate` says whether a high score marks a row that harms.
        """
        draw = Draw(max_eval_n, eval_seed, split)
        return evaluation.score(loaded_of(self), attributions, query_ids, draw, metrics, negate)

    def compare(self, explainers: Mapping[str, Any], **options: Any) -> Comparison:
        """`evaluate` each ``name: (explainer_cls, expl_kwargs)`` with `options`, and rank them.

        The best of each family of trivial scores is added, unless ``baselines=False``.
        ``tune=True`` adds a row for each method at the best point of its ``grid``, and
        ``cost=True`` splits each method's seconds into set-up and seconds a query.
        """
        return compare(loaded_of(self), explainers, **options)

    def tune(
        self,
        explainer_cls: type,
        grid: grid_search.Grid | None = None,
        expl_kwargs: Kwargs = None,
        **options: Any,
    ) -> BenchmarkResult:
        """Pick the best of `grid`, or of the class's own, on the tune split. Report it on test."""
        return grid_search.tune(loaded_of(self), explainer_cls, grid, expl_kwargs, **options)

    def audit(
        self,
        explainers: Sequence[str] = METHODS,
        *,
        max_eval_n: int | None = 200,
        tune: bool = True,
        retrain: bool = True,
        save: bool = False,
    ) -> Audit:
        """Test whether this benchmark can be won without attributing.

        It passes if its truth is causal, and if the best of the built-in `explainers`, chosen on
        the tune split, beats every trivial score beyond noise. With ``tune=False`` they keep their
        default arguments. Planted truth is checked by retraining up to four models, so with
        ``retrain=False`` it cannot pass. `save` writes the verdict into the bundle, whose
        fingerprint stays the same.
        """
        return audit(loaded_of(self), explainers, Draw(max_eval_n), tune, retrain, save)

    def queries(
        self, max_eval_n: int | None = 1000, eval_seed: int = 42, *, split: str = "test"
    ) -> Queries:
        """Return up to `max_eval_n` queries (None: all). Fewer are always a prefix of more."""
        return self._loaded.queries(Draw(max_eval_n, eval_seed, split))

    def ground_truth(self, queries: Queries) -> Truth:
        """Return the truth for `queries`, or None where the task has none."""
        return self._loaded.ground_truth(queries)

    def retrain(self, keep: Any, queries: Queries, *, seeds: int = 1, run: str = "fresh") -> Tensor:
        """Train again on each row of the bool masks `keep` ``[K, N]``, and measure `queries`.

        A ``"fresh"`` run has new initial weights and a new order for each of its `seeds`. A
        ``"fixed"`` one is the main run with the dropped rows at weight 0. It returns ``[S, K, Q]``.
        """
        return retraining.retrain(loaded_of(self), keep, queries, seeds, run)

    def sanity_check(self) -> dict[str, float]:
        """Measure the model's accuracies, and whether it learnt what was planted."""
        return self._loaded.task.figures(self._loaded, self.model)

    @cached_property
    def model(self) -> nn.Module:
        """The trained model, in eval mode. Explainers get their own, so changes do not count."""
        return self._loaded.task.model(loaded_of(self), self.checkpoints)

    @property
    def checkpoints(self) -> list[Path]:
        """The checkpoints' files, the trained model last."""
        return self._loaded.bundle.checkpoints

    @property
    def train_dataset(self) -> Examples:
        """``(input, label)`` as trained on; its ``transform_indices`` are the changed rows."""
        return self._loaded.data.train

    @property
    def eval_dataset(self) -> Examples:
        """``(input, label)`` that queries are drawn from, with the task's changes in place."""
        return self._loaded.data.eval

    @property
    def class_names(self) -> list[str] | None:
        """The label in the data that each class number stands for; None if those were numbers."""
        return class_names(self._loaded.bundle)

    @property
    def tokenizer(self) -> Any:
        """The tokenizer of a text model; None for any other."""
        return self._loaded.architecture.tokenizer

    @classmethod
    def _serving(cls, card: Card) -> type[Self]:
        """Return the class of the task of `card`, or this one if it is a subclass of that."""
        found = _classes.get(card.task, Benchmark)
        if issubclass(found, cls):
            return found
        if any(issubclass(cls, each) != (each is found) for each in _classes.values()):
            raise ConfigError(
                f"{card.id} is a {card.task} benchmark, which {cls.__name__} does not serve. "
                f"Use {' or '.join(dict.fromkeys([found.__name__, 'Benchmark']))}."
            )
        return cls

    @classmethod
    def _open(
        cls,
        located: Located,
        device: Device,
        user: UserObjects,
        written: Card | None = None,
        workers: Workers | None = None,
    ) -> Self:
        return cls._serving(located.bundle.card)(load(located, device, user, written, workers))

    @classmethod
    def _passes(
        cls, config: "Benchmark | CardLike", device: Device, method: Method, options: Options
    ) -> list[Attribution]:
        """Return every pass of `method` on a benchmark, or on the one that a card or id names."""
        if isinstance(config, Benchmark):
            cls._serving(config.config)
        elif isinstance(config, Card | Mapping) or Path(config).expanduser().is_file():
            config = cls.from_config(config, device=device)
        else:
            located = locate(config, build_on=usable_device(device))
            config = cls._open(located, device, UserObjects())
        bench = loaded_of(config)
        queries = bench.queries(options.draw)
        return [each for seed in options.seeds for each in passes_of(bench, method, queries, seed)]


def front_of(loaded: LoadedBenchmark) -> Benchmark:
    return _classes.get(loaded.card.task, Benchmark)(loaded)


def loaded_of(bench: Benchmark) -> LoadedBenchmark:
    """Return `bench` for the steps below, with what its user has assigned or overridden."""
    return replace(
        bench._loaded,
        device=torch.device(bench.device),
        repo_id=bench.repo_id,
        commit=bench.commit,
        queries=lambda draw: bench.queries(draw.max_eval_n, draw.eval_seed, split=draw.split),
        ground_truth=bench.ground_truth,
    )
