"""The audit: whether any of the listed trivial scores wins a benchmark."""

import tempfile
import textwrap
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from tdahub._randomness import derive_seed
from tdahub.benchmarks.core.loaded import LoadedBenchmark
from tdahub.benchmarks.core.method import Method
from tdahub.benchmarks.core.provenance import data_hashes
from tdahub.benchmarks.core.rows import Draw, Queries
from tdahub.benchmarks.core.verdict import save_verdict, saved_verdict, verdict_of
from tdahub.benchmarks.evaluate import baselines, evaluation, grid_search
from tdahub.benchmarks.evaluate.evaluation import REFUSALS, Options
from tdahub.benchmarks.evaluate.retraining import effects_of_rows
from tdahub.errors import ConfigError, ExplainerError
from tdahub.explainers.registry import resolve_explainer
from tdahub.metrics.intervals import paired_interval
from tdahub.metrics.outputs import SCORE
from tdahub.metrics.truth import RelevanceTruth, StepTruth, SubsetTruth, Truth
from tdahub.results.comparison import Comparison
from tdahub.results.layout import pairs
from tdahub.results.result import BenchmarkResult
from tdahub.results.standings import Standings
from tdahub.results.verdict import FORMAT_VERSION, Verdict
from tdahub.store.tensors import save_checkpoint

METHODS = ("similarity", "grad_dot", "grad_cos", "ekfac")
BLIND = "best_query_blind"
UNTRAINED = "untrained_"  # and the name of the method


class Audit:
    """The outcome of `Benchmark.audit`.

    Attributes
    ----------
    passed
        Whether the truth is causal, and a built-in method beats each trivial one of `scores`
        beyond noise. It shows nothing about scores that were not tried.
    reasons
        Sentences that say why it passed, or what went wrong.
    scores
        Name -> result on the test split: of the best method, of the best of each trivial family,
        of the best method on untrained weights, such as ``untrained_ekfac``, and of
        ``best_query_blind``, a ranking made from the truth that is the same for all queries.
    figures
        ``ceiling`` is a perfect score or the noise ceiling, and ``headroom`` its distance from the
        best trivial score. For planted truth, ``effect`` is the share of queries that have their
        target, and ``effect_without_own_rows`` and ``effect_without_other_rows`` that share after
        retraining. Each is there only where it can be computed.
    """

    passed: bool
    reasons: list[str]
    scores: dict[str, BenchmarkResult]
    figures: dict[str, float]

    def __init__(self, _verdict: Verdict, _comparison: Comparison) -> None:
        self._verdict, self._comparison = _verdict, _comparison
        self.passed, self.reasons = bool(_verdict.passed), list(_verdict.reasons)
        self.scores, self.figures = dict(_comparison.results), dict(_verdict.figures)

    def __repr__(self) -> str:
        figures = ", ".join(f"{name} {value:.3f}" for name, value in self.figures.items())
        lines = [f"The audit {self._verdict.word}.", *self.reasons, *filter(None, [figures])]
        wrapped = [textwrap.fill(line, 100, subsequent_indent="  ") for line in lines]
        return "\n".join([repr(self._comparison), *wrapped])


class _Finding(NamedTuple):
    holds: bool
    reason: str


def audit(
    bench: LoadedBenchmark,
    names: Sequence[str],
    options: Options,
    tune: bool,
    retrain: bool,
    save: bool,
) -> Audit:
    names = [names] if isinstance(names, str) else list(names)
    families = baselines.audited_families(bench)
    if (named := baselines.EMBEDDING).name in names:
        families.append(named)
        names = [name for name in names if name != named.name] or METHODS
    if tuple(names) == METHODS and (earlier := verdict_of(bench.bundle)):
        # Too slow to try everywhere, but a verdict that rests on one is repeated with it.
        names = [*names, *(name for name in ("source", "unrolled") if name in earlier.scores)]
    methods = _built_in(names)
    queries = bench.queries(options.draw)
    if save:
        _check_may_save(bench, len(queries))
    findings = [_Finding(False, "It is a diagnostic, on which no score is the best.")]
    scores: dict[str, BenchmarkResult] = {}
    trivials: dict[str, BenchmarkResult] = {}
    figures: dict[str, float] = {}
    if bench.task.ranked:
        truth = bench.ground_truth(queries)
        trivials = _trivial_scores(bench, families, truth, options)
        scores = _best_method(bench, methods, options, tune)
        findings = []
        try:
            trivials |= _untrained(bench, [*scores], options, tune)
        except ConfigError as error:
            findings.append(_Finding(False, f"No method could run on untrained weights. {error}"))
        figures = _headroom(bench, truth, options.draw, list(trivials.values()))
        tried = ", ".join(methods) + ("" if tune else " (not tuned)")
        findings.insert(0, _lead(scores, trivials, tried))
        if _is_planted(truth) and bench.task.passes[0].has_queries:
            findings.append(_causality(bench, queries, truth, retrain, figures))
    passed, scores = all(finding.holds for finding in findings), scores | trivials
    verdict = Verdict(
        format_version=FORMAT_VERSION,
        passed=passed,
        reasons=[finding.reason for finding in findings if finding.holds == passed],
        figures=figures,
        scores={name: result[SCORE] for name, result in scores.items()},
        fingerprint=bench.bundle.fingerprint,
        queries=len(queries),
        arguments={name: result.expl_kwargs for name, result in scores.items()},
        data=data_hashes(bench.bundle),
    )
    if save:
        save_verdict(bench.bundle, verdict)
    for result in scores.values():
        result.audit = None  # Any verdict that it carries is an earlier one.
    return Audit(verdict, Comparison(scores, baselines=trivials, _untitled=bench.card.id))


def _check_may_save(bench: LoadedBenchmark, queries: int) -> None:
    if bench.commit:
        raise ConfigError(
            f"{bench.repo_id} is published, so its audit cannot be saved. Audit the folder that "
            "it was pushed from, and push that again."
        )
    saved = saved_verdict(bench.bundle)
    if saved and saved.format_version == FORMAT_VERSION and queries < (saved.queries or 0):
        raise ConfigError(
            f"The saved verdict on {bench.card.id} rests on {saved.queries:,} queries, and one on "
            f"{queries:,} cannot replace it. Raise max_eval_n, or do not save."
        )


def _built_in(names: Sequence[str]) -> dict[str, Method]:
    """A verdict must not rest on code that a reader lacks, or that may know the answers."""
    methods = {name: Method(resolve_explainer(name)) for name in names if isinstance(name, str)}
    foreign = [m for m in methods.values() if not m.cls.__module__.startswith("tdahub.")]
    if not names or methods.keys() != set(names) or foreign:
        raise ConfigError(f"An audit takes names of built-in explainers, such as {list(METHODS)}.")
    if trivials := [name for name, method in methods.items() if baselines.is_trivial(method)]:
        raise ConfigError(f"{trivials[0]} is a trivial score, which every audit runs anyway.")
    return methods


def _is_planted(truth: Truth) -> bool:
    """Whether scores are of finding certain rows. Other truth comes from training itself."""
    return isinstance(truth, RelevanceTruth) and not isinstance(truth, StepTruth)


def _trivial_scores(
    bench: LoadedBenchmark, families: list[baselines.Family], truth: Truth, options: Options
) -> dict[str, BenchmarkResult]:
    scores = {}
    for family in families:
        with suppress(*REFUSALS):
            scores[family.name] = family.best(bench, options).run(bench, options)
    if isinstance(truth, RelevanceTruth):
        ranking = baselines.best_blind_ranking(bench.suite()._official, truth.relevant)
        if ranking is not None:
            matrix = ranking.expand(truth.shape)
            scores[BLIND] = evaluation.score(bench, matrix, None, options.draw, None)
    return scores


def _best_method(
    bench: LoadedBenchmark, methods: dict[str, Method], options: Options, tune: bool
) -> dict[str, BenchmarkResult]:
    """Only the tune split's winner meets the test split, so that luck has one chance."""
    grids = {name: tune and grid_search.declared_points(each) for name, each in methods.items()}
    if len(methods) == 1 and not any(grids.values()):
        with suppress(*REFUSALS):
            return {name: evaluation.run(bench, each, options) for name, each in methods.items()}
        return {}
    choices = {}
    for name, method in methods.items():
        with suppress(ExplainerError):
            choices[name] = grid_search.choose(bench, method, grids[name] or [{}], options)
    best = sorted(choices, key=lambda name: -choices[name].merit)[:1]
    return {name: choices[name].run(bench, options) for name in best}


def _untrained(
    bench: LoadedBenchmark, winners: list[str], options: Options, tune: bool
) -> dict[str, BenchmarkResult]:
    """Return the winner's score on the weights before training, for which it is tuned anew.

    A method that replays training has no such score, and EK-FAC stands in for it.
    """
    if not (winners and bench.bundle.checkpoints):
        return {}
    seed = derive_seed(bench.card.seed, "model")
    if bench.adopted or bench.user.copies_a_module:  # A fresh model may be the trained one.
        model = bench.architecture.random(seed)
    else:
        model = bench.architecture.to_retrain(bench.written.model, bench.offline).fresh(seed)
    with tempfile.TemporaryDirectory(prefix="tdahub-") as folder:
        save_checkpoint(path := Path(folder, "untrained.safetensors"), model, 1.0)
        for name in dict.fromkeys([*winners, "ekfac"]):
            method = Method(resolve_explainer(name), untrained=path)
            if found := _best_method(bench, {UNTRAINED + name: method}, options, tune):
                return found
    raise ConfigError(f"{winners[0]} has no score there.")


def _headroom(
    bench: LoadedBenchmark, truth: Truth, draw: Draw, trivials: list[BenchmarkResult]
) -> dict[str, float]:
    if not trivials:
        return {}
    best = max(trivials, key=lambda result: result.merit)
    if isinstance(truth, SubsetTruth):
        ceiling = best.get("noise_ceiling", 1.0)
    elif isinstance(truth, RelevanceTruth) and _is_planted(truth):
        ceiling = evaluation.score(bench, truth.relevant.float(), None, draw, None)[SCORE]
    else:
        return {}
    return {"ceiling": ceiling, "headroom": abs(ceiling - best[SCORE])}


def _lead(
    scores: dict[str, BenchmarkResult], trivials: dict[str, BenchmarkResult], tried: str
) -> _Finding:
    if not scores or not trivials:
        return _Finding(False, f"None of {tried} can be set against a trivial score.")
    ((name, result),) = scores.items()
    standings = Standings([scores | trivials])
    unbeaten = [other for other in trivials if not standings.beats(name, other)]
    rival = max(unbeaten or trivials, key=standings.merits.__getitem__)
    ours, theirs = f"{result[SCORE]:.3f}", f"{trivials[rival][SCORE]:.3f}"
    if result.expl_kwargs:
        ours += f", tuned to {pairs(result.expl_kwargs)}"
    beaten = f"all {len(trivials)} trivial scores that were tried"
    reason = f"{name} ({ours}) beats {beaten} ({rival}: {theirs})"
    if unbeaten:
        who = "One ranking for all queries" if rival == BLIND else f"The trivial {rival}"
        reason = (
            f"{who} scores {theirs}, which the best of {tried} does not beat beyond noise "
            f"({name}: {ours})"
        )
    caveats = "".join(f" ‡ {name}: {caveat}." for caveat in result.caveats)
    return _Finding(not unbeaten, f"{reason} on {result.scored_on}.{caveats}")


def _causality(
    bench: LoadedBenchmark, queries: Queries, truth: Truth, retrain: bool, figures: dict[str, float]
) -> _Finding:
    assert isinstance(truth, RelevanceTruth)
    unknown = "Whether the relevant rows cause the predictions was not checked."
    if not retrain:
        return _Finding(False, unknown)
    try:
        effects = effects_of_rows(bench, queries, truth.relevant)
    except ConfigError as error:
        return _Finding(False, f"{unknown} {error}")
    main, own, others = (float(effect.mean()) for effect in effects)
    figures.update(effect=main, effect_without_own_rows=own, effect_without_other_rows=others)
    gap = paired_interval(effects[2].numpy(), effects[1].numpy())
    # Other rows must leave half of the effect, and a query's own take half of the rest.
    is_causal = others >= main / 2 and own <= others / 2 and gap is not None and gap[0] > 0
    return _Finding(
        is_causal,
        f"The truth is {'' if is_causal else 'not '}causal: the effect goes from "
        f"{100 * main:.0f} % to {100 * own:.0f} % without a query's rows, and to "
        f"{100 * others:.0f} % without as many others.",
    )
