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
from tdahub.benchmarks.evaluate.stored_results import save_comparison, stored_comparison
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
from tdahub.results.citations import bibtex
from tdahub.results.comparison import Comparison
from tdahub.results.result import BenchmarkResult
from tdahub.store.catalog import is_shipped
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
        """Load and verify a benchmark.

        Parameters
        ----------
        bench_id
            A bundle's folder, a Hub repo (``org/name@v2``) or a built-in name. The last means the
            repo in ``TDAHUB_NAMESPACE`` if that is set. Otherwise it means the bundle that is
            shipped for a suite's benchmark, and any other is built from its card, once.
        cache_dir
            Holds downloads and built-in builds, in place of ``TDAHUB_HOME``.
        device
            Where models run, such as ``"cuda"``.
        offline
            Use only what was downloaded before.
        revision, token
            A Hub repo's tag or commit, and the Hub's token, by default that of your login.
        model, objective
            Those of a bundle that names none registered here.
        train_fn
            To retrain, a bundle that was built with one needs it again.
        evaluator
            The model of an in-context benchmark.
        workers, ray
            How many processes retrain, by default one a core, or else a Ray cluster's address.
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
        Models run on `device`.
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
        it. Your own objects replace the card's.

        Parameters
        ----------
        use_pid
            Append the process id to the folder's name.
        sealed_dir
            Where a card's sealed truth goes.
        model
            ``model()`` makes a fresh module.
        train_dataset, eval_dataset
            Inputs and labels: the training rows, and the rows that queries are drawn from.
        train_fn
            ``train_fn(model, dataset, seed)`` trains in place.
        checkpoints
            Those of a model that is trained already, oldest first. It is not trained again.
        evaluator
            Gives the outcomes of an in-context benchmark.
        objective
            What is trained on and measured.
        device, workers, ray
            As in `load_pretrained`.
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
        """Check the right to write to `repo_id`, build the benchmark, and publish it.

        `config`, `device`, `use_pid` and `options` go to `train`. `version`, `private` and `token`
        go to `push_to_hub`. By default `repo_id` is the card's.
        """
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
        """Cache the attributions for `config`, a card, an id or a benchmark, and return the entry.

        Parameters
        ----------
        explainer_cls, expl_kwargs, batch_size, max_eval_n, eval_seed, split, repeats, seed
            As in `evaluate`.
        cache_dir
            By default ``$TDAHUB_HOME/explanations``.
        device
            Where models run, unless `config` is a benchmark that is loaded already.
        """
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
        """Cache attributions, and publish their entry.

        Parameters
        ----------
        config, explainer_cls, expl_kwargs, batch_size, cache_dir, device, **options
            As in `explain`.
        repo_id, version, private, token
            As in `push_to_hub`.
        """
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
        """Publish the bundle as one commit of `repo_id`, and return its sha.

        Its tag is `version`, or the next vN. `private` is for a repo that is new, and refuses one
        that is public. `token` is the Hub's, by default that of your login.
        """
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

        Parameters
        ----------
        explainer_cls, expl_kwargs
            The class of an `Explainer`, and its arguments beside the model, data and checkpoints.
        batch_size
            The queries in one call of the explainer: by default 128, unless it asks for its own.
        max_eval_n, eval_seed
            How many queries to score at most (None: all), and the seed that draws them.
        cache_dir
            A folder that keeps the attributions. Without one they are not kept.
        use_cached_expl
            Read the attributions from the cache, and compute none.
        metrics
            Names, classes or instances of metrics to add to the task's own.
        repeats, seed
            How often to run the explainer, under seeds from `seed` up. Each run is scored on its
            own, and the score is their mean. A ``seed`` in `expl_kwargs` is added to each run's.
        reducer
            ``"max"``, ``"median"``, ``"mode"`` or a function adds a key such as ``score_max``.
        split : {"test", "tune"}
            The queries to draw from. The two share no row.
        explanations_repo
            A Hub repo to read the attributions from, as `explain_and_push_to_hub` wrote it.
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
        `max_eval_n`, `eval_seed`, `split` and `metrics` are as in `evaluate`.
        """
        draw = Draw(max_eval_n, eval_seed, split)
        return evaluation.score(loaded_of(self), attributions, query_ids, draw, metrics, negate)

    def compare(self, explainers: Mapping[str, Any], **options: Any) -> Comparison:
        """`evaluate` each of `explainers` with the same `options`, and rank them.

        Each is ``name: explainer_cls`` or ``name: (explainer_cls, expl_kwargs)``.
        The best of each family of trivial scores is added, unless ``baselines=False``.
        ``tune=True`` adds a row for each method at the best point of its ``grid``, and
        ``cost=True`` splits a method's seconds into set-up and queries, and gives its peak memory.
        ``with_results=True`` ranks them among the stored `results`, by default on those queries.
        """
        return compare(loaded_of(self), explainers, **options)

    def results(self) -> dict[str, BenchmarkResult]:
        """Return the results that are stored with the benchmark, by name. Nothing is run."""
        return stored_comparison(self._loaded.bundle, self.repo_id, self.commit).results

    def save_results(self, comparison: Comparison) -> None:
        """Store the results of `comparison` in the bundle, in place of any of the same names.

        The fingerprint stays the same, and `push_to_hub` publishes them.
        """
        if self.commit or is_shipped(self._loaded.bundle):
            raise ConfigError(
                f"This is a copy of {self.repo_id or self.config.id}, whose results are the same "
                "for everyone. Keep yours with comparison.to_json or, if the benchmark is yours, "
                "save them in the folder that it was built in, and push that again."
            )
        save_comparison(self._loaded.bundle, comparison)

    def tune(
        self,
        explainer_cls: type,
        grid: grid_search.Grid | None = None,
        expl_kwargs: Kwargs = None,
        **options: Any,
    ) -> BenchmarkResult:
        """Pick the best of `grid`, or of the class's own, on the tune split. Report it on test.

        `grid` is a dict of lists or a list of dicts, of arguments to try beside `expl_kwargs`.
        Those, `explainer_cls` and `options` are as in `evaluate`.
        """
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
        """Test whether any of the listed trivial scores wins this benchmark.

        It passes if its truth is causal, and if the best of the built-in `explainers`, chosen on
        the tune split, beats each of those scores beyond noise. With ``tune=False`` they keep their
        default arguments. Planted truth is checked by retraining up to four models, so with
        ``retrain=False`` it cannot pass. `save` writes the verdict into the bundle, whose
        fingerprint stays the same. Scores are on up to `max_eval_n` queries.
        """
        return audit(loaded_of(self), explainers, Options(Draw(max_eval_n)), tune, retrain, save)

    def queries(
        self, max_eval_n: int | None = 1000, eval_seed: int = 42, *, split: str = "test"
    ) -> Queries:
        """Return up to `max_eval_n` queries (None: all). Fewer are always a prefix of more.

        `eval_seed` draws them from the `split`, which is ``"test"`` or ``"tune"``.
        """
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

    @property
    def citation(self) -> str:
        """BibTeX for the benchmark, its data, its pretrained model, its truth and its task."""
        return bibtex([self.config])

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
