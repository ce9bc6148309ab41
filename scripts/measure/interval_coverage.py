"""Simulate benchmarks whose truth is known, and count how often the 95 % intervals cover it."""

import argparse
from collections.abc import Callable, Iterator
from itertools import product

import numpy as np
from scipy.stats import norm

from tdahub.metrics import MetricSuite, RelevanceTruth, SubsetTruth, TaskType
from tdahub.metrics.intervals import Interval, mean_interval, paired_interval
from tdahub.metrics.noise import Noise
from tdahub.metrics.outputs import Output
from tdahub.results.standings import Score, over_seeds

Rng = np.random.Generator
Draw = Callable[[Rng, int], np.ndarray]

# Name -> (true mean, a sample of per-query scores).
MEANS: dict[str, tuple[float, Draw]] = {
    "0/1, mean 0.5": (0.5, lambda rng, n: rng.random(n) < 0.5),
    "0/1, mean 0.95": (0.95, lambda rng, n: rng.random(n) < 0.95),
    "0/1 with ties": (0.885, lambda rng, n: rng.choice([0, 0.5, 1], n, p=[0.1, 0.03, 0.87])),
    "beta(2, 2)": (0.5, lambda rng, n: rng.beta(2, 2, n)),
    "beta(4, 0.2), skewed": (4 / 4.2, lambda rng, n: rng.beta(4, 0.2, n)),
}
# Name -> (true difference, two methods' scores on queries of shared difficulty).
PAIRS: dict[str, tuple[float, Draw]] = {
    "0/1, 0.9 - 0.8": (
        0.1,
        lambda rng, n: (
            0.8 * rng.normal(size=n) + 0.6 * rng.normal(size=(2, n)) < norm.ppf([[0.9], [0.8]])
        ),
    ),
    "continuous": (
        0.5 * (0.8 - 0.6),
        lambda rng, n: rng.beta(2, 2, n) * rng.beta([[4], [3]], [[1], [2]], (2, n)),
    ),
}


def coverage(intervals: list[Interval | None], truth: float) -> float:
    return float(np.mean([i is not None and i[0] <= truth <= i[1] for i in intervals]))


def over_queries(trials: int, n: int) -> Iterator[tuple[str, float]]:
    rng = np.random.default_rng(n)
    for name, (truth, draw) in MEANS.items():
        found = [mean_interval(draw(rng, n).astype(float)) for _ in range(trials)]
        yield f"mean, {name}", coverage(found, truth)
    for name, (truth, draw) in PAIRS.items():
        found = [paired_interval(*draw(rng, n).astype(float)) for _ in range(trials)]
        yield f"paired, {name}", coverage(found, truth)


def outputs(task: str, rows: np.ndarray, truth: RelevanceTruth | SubsetTruth) -> dict[str, Output]:
    suite = MetricSuite(task)
    suite.update(rows, truth)
    return suite._outputs()


def interval(first: Output, second: Output | None = None) -> Interval | None:
    assert first.noise
    if second is None:
        return first.noise.interval(first.values)
    assert second.noise
    return first.noise.gap_interval(second.noise, first.values - second.values)


def mislabeling(trials: int, rows: int = 1000) -> Iterator[tuple[str, float]]:
    """A tenth of the rows is flipped, and a detector shifts their scores by 1 or 2.5 deviations."""
    rng, shifts = np.random.default_rng(0), np.array([[1.0], [2.5]])
    flipped = np.arange(rows) % 10 == 0
    weak, strong = 0.05 + 0.9 * norm.cdf(shifts[:, 0] / np.sqrt(2))
    runs = []
    for _ in range(trials):
        scores = 0.8 * rng.normal(size=rows) + 0.6 * rng.normal(size=(2, rows)) + shifts * flipped
        truth = RelevanceTruth(flipped[None])
        task = TaskType.MISLABELING_DETECTION
        runs.append([outputs(task, row[None], truth)["score"] for row in scores])
    yield f"area {weak:.2f}", coverage([interval(a) for a, _ in runs], weak)
    yield f"area {strong:.2f}", coverage([interval(b) for _, b in runs], strong)
    yield "paired", coverage([interval(b, a) for a, b in runs], strong - weak)


def lds_world(
    rng: Rng, queries: int, subsets: int, seeds: int, shared: float, noise: float = 1.0
) -> tuple[np.ndarray, np.ndarray, SubsetTruth]:
    """Return true effects ``[Q, N]``, a method's errors, and outcomes that are linear plus noise.

    `shared` is the part of the variance that all queries have in common, as they do when a subset
    gives a better or a worse model overall. It is what makes the choice of subsets matter.
    """
    n, fixed = 200, np.random.default_rng(0)

    def mix(common: np.ndarray, own: np.ndarray) -> np.ndarray:
        return np.sqrt(shared) * common + np.sqrt(1 - shared) * own

    effects, errors = (mix(fixed.normal(size=n), rng.normal(size=(queries, n))) for _ in range(2))
    errors *= rng.uniform(0.5, 1.5, (queries, 1))
    masks = rng.random((subsets, n)).argsort(1) < n // 2
    training = mix(rng.normal(size=(seeds, subsets, 1)), rng.normal(size=(seeds, subsets, queries)))
    return effects, errors, SubsetTruth(masks, masks @ effects.T + noise * n**0.5 / 2 * training)


def lds(trials: int, queries: int, subsets: int, shared: float) -> Iterator[tuple[str, float]]:
    """The truth is the mean score over all trials, each with new queries, subsets and seeds."""
    rng, task, runs = np.random.default_rng(1), TaskType.LINEAR_DATAMODELING, []
    for _ in range(trials):
        effects, errors, truth = lds_world(rng, queries, subsets, 1, shared)
        runs.append([outputs(task, effects + k * errors, truth)["score"] for k in (0.7, 1.5)])
    yield from two_methods(runs)
    good = np.mean([a.values.mean() for a, _ in runs])
    yield "queries alone", coverage([mean_interval(a.values) for a, _ in runs], good)


def leave_one_out(trials: int, queries: int = 100, rows: int = 300) -> Iterator[tuple[str, float]]:
    """Few rows matter much, and some matter to every query, as in real training."""
    rng, masks, runs = np.random.default_rng(3), ~np.eye(rows, dtype=bool), []
    for _ in range(trials):
        size = rng.lognormal(0, 0.5, rows) * rng.lognormal(0, 0.7, (queries, rows))
        effects, errors = size * rng.normal(size=(2, queries, rows))
        truth = SubsetTruth(masks, -effects.T[None])
        scored = (outputs(TaskType.LEAVE_ONE_OUT, effects + k * errors, truth) for k in (0.5, 2))
        runs.append([each["score"] for each in scored])
    yield from two_methods(runs)


def removal(trials: int, queries: int = 100, seeds: int = 3) -> Iterator[tuple[str, float]]:
    """Fresh runs, in which each seed's model on all rows moves every query's fall alike."""
    rng, runs = np.random.default_rng(5), []
    for _ in range(trials):
        whole = 0.1 * rng.normal(size=(seeds, 1)) + 0.3 * rng.normal(size=(seeds, queries))
        falls = np.array([1.5, 0.5])[:, None, None] * rng.gamma(2, 0.5, queries)
        values = whole + falls + 0.3 * rng.normal(size=(2, seeds, queries))
        runs.append([Output("", True, v.mean(0), True, noise=Noise.of_held_out(v)) for v in values])
    yield from two_methods(runs)


def two_methods(runs: list[list[Output]]) -> Iterator[tuple[str, float]]:
    """The truth is the mean score over all trials."""
    good, poor = np.mean([[output.values.mean() for output in run] for run in runs], 0)
    yield f"score {good:.2f}", coverage([interval(a) for a, _ in runs], good)
    yield f"score {poor:.2f}", coverage([interval(b) for _, b in runs], poor)
    yield "paired", coverage([interval(a, b) for a, b in runs], good - poor)


def pooled(trials: int, seeds: int, rows: int = 125) -> Iterator[tuple[str, float]]:
    """Each seed has its own test split of the same rows. A paired difference has the same form."""
    rng = np.random.default_rng(6)
    for between, shared in product((0, 0.03, 0.1, 0.3, 1), (0, 1, 3)):
        found = []
        for _ in range(trials):
            difficulty, scores = rng.normal(0, shared, rows), []
            for _ in range(seeds):
                ids = rng.permutation(rows)[: rows * 4 // 5]
                values = rng.normal(0, between) + difficulty[ids] + rng.normal(size=len(ids))
                half = 1.96 * values.std(ddof=1) / np.sqrt(len(ids))
                ends = values.mean() - half, values.mean() + half
                scores.append(Score(float(values.mean()), ends, ids, values))
            found.append(over_seeds(scores).interval)
        yield f"seeds {between}, queries {shared}", coverage(found, 0)


def ceiling(trials: int, seeds: int, noise: float) -> tuple[float, float]:
    """Return the mean estimated ceiling, and the mean score of the true effects."""
    rng, found = np.random.default_rng(2), []
    for _ in range(trials):
        effects, _, truth = lds_world(rng, 50, 50, seeds, 0.2, noise)
        run = outputs(TaskType.LINEAR_DATAMODELING, effects, truth)
        found.append([run[key].values.mean() for key in ("noise_ceiling", "score")])
    estimate, perfect = np.mean(found, 0)
    return estimate, perfect


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=2000, help="LDS gets half as many")
    parser.add_argument("--only", default="", help="the first word of the sections to run")
    trials, only = (args := parser.parse_args()).trials, args.only
    sections = {
        "200 queries": over_queries(trials, 200),
        "1,000 queries": over_queries(trials, 1000),
        "Mislabeling, 1,000 rows": mislabeling(trials),
        "LDS, 200 queries, 50 subsets, shared effects": lds(trials // 2, 200, 50, 0.3),
        "LDS, 200 queries, 50 subsets, independent queries": lds(trials // 2, 200, 50, 0.0),
        "Leave-one-out, 100 queries, 300 rows": leave_one_out(trials // 2),
        "Removal, 100 queries, 3 fresh seeds": removal(trials),
        **{f"Pooled, {seeds} card seeds": pooled(trials, seeds) for seeds in (2, 3, 5)},
    }
    for title in (title for title in sections if title.startswith(only)):
        print(title)
        for name, share in sections[title]:
            print(f"  {name:32} {share:.1%}", flush=True)
    if only:
        return
    print("Noise ceiling, 50 subsets: estimate, and score of the true effects")
    for noise in (0.5, 1.0, 2.0):
        for seeds in (2, 4):
            estimate, perfect = ceiling(max(1, trials // 50), seeds, noise)
            print(f"  noise/signal {noise}, {seeds} seeds        {estimate:.3f}  {perfect:.3f}")


if __name__ == "__main__":
    main()
