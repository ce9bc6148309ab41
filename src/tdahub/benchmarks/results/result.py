"""The result of one explainer on one benchmark."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tdahub.benchmarks.results import reporting
from tdahub.benchmarks.results.compared import Compared
from tdahub.benchmarks.results.pictures import Sample
from tdahub.benchmarks.results.result_file import ResultRecord, parse, read_json, write_json
from tdahub.config.names import suggest
from tdahub.errors import MetricError
from tdahub.metrics.intervals import Interval, mean, mean_interval
from tdahub.metrics.outputs import SCORE


class BenchmarkResult(Mapping[str, float]):
    """A mapping from each metric output to its value; ``result["score"]`` is the official one.

    Attributes
    ----------
    ci
        Key -> 95 % interval, or None. It holds for this benchmark's one trained model.
    per_query
        Key -> ``[Q]``, in the order of `query_ids`, `labels` and `targets`.
    higher_is_better
        Key -> its direction, or None where neither end is better.
    metric
        The name of the official metric.
    seconds
        The time taken to get the attributions of one repeat, set-up included and scoring not.
        It is not the method's cost if `explainer` is None, or if `cached`: then they were read,
        all of them or, in a resumed run, some.
    setup_seconds, seconds_per_query
        The two parts of `seconds`, after ``compare(cost=True)``; else None.
    caveats
        Why the score is in doubt, such as a solver that did not converge, or a cache entry whose
        code has changed.
    bench_id, task, fingerprint, repo_id, commit
        The benchmark. `commit` is None for a local build.
    split, max_eval_n, eval_seed, n_queries
        The queries.
    explainer, expl_kwargs, repeats, reducer, seed
        The method. Paths and objects among its arguments are replaced by placeholders.
    models_trained
        How many models one repeat replayed or trained through its ``trainer``. It is None if the
        attributions were read.
    trials
        After `tune`, each candidate's ``expl_kwargs`` with its ``score`` or its ``refusal``.
    """

    def __init__(self, record: ResultRecord, _sample: Sample | None = None) -> None:
        self._record, self._sample = record, _sample
        self.ci: dict[str, Interval | None] = dict(record.ci)
        self.per_query = {
            key: torch.tensor(values, dtype=torch.float64)
            for key, values in record.per_query.items()
        }
        self.higher_is_better = {key: o.higher_is_better for key, o in record.outputs.items()}
        self.metric = record.outputs[SCORE].metric if SCORE in record.outputs else None
        self.seconds, self.cached = record.seconds, record.cached
        self.setup_seconds, self.seconds_per_query = record.setup_seconds, record.seconds_per_query
        self.caveats = list(record.caveats)
        self.bench_id, self.task, self.ranked = record.bench_id, record.task, record.ranked
        self.fingerprint = record.fingerprint
        self.repo_id, self.commit = record.repo_id, record.commit
        self.split, self.n_queries = record.split, len(record.query_ids)
        self.max_eval_n, self.eval_seed = record.max_eval_n, record.eval_seed
        self.query_ids = list(record.query_ids)
        self.labels, self.targets = list(record.labels), list(record.targets)
        self.explainer, self.expl_kwargs = record.explainer, dict(record.expl_kwargs)
        self.repeats, self.reducer, self.seed = record.repeats, record.reducer, record.seed
        self.trials, self.models_trained = list(record.trials), record.models_trained

    def __getitem__(self, key: str) -> float:
        return self._record.values[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._record.values)

    def __len__(self) -> int:
        return len(self._record.values)

    def __reduce__(self) -> tuple[Any, ...]:
        # A result that leaves its process must not take the model and the data with it.
        return BenchmarkResult, (self._record,)

    def __repr__(self) -> str:
        parts = [self.bench_id]
        for key, value in self.items():
            ci = self.ci[key]
            parts.append(f"{key}={value:.4g}" + (f" [{ci[0]:.4g}, {ci[1]:.4g}]" if ci else ""))
        return f"BenchmarkResult({', '.join(parts + self.caveats)})"

    def _repr_html_(self) -> str:
        name = (self.explainer or "attributions").rpartition(".")[2]
        return reporting.render([Compared({name: self._record})], "html")

    def by(self, column: str = "label") -> dict[int, "BenchmarkResult"]:
        """Return the per-query keys for the queries of each ``"label"`` or ``"target"``.

        The groups have no intervals for LDS, whose noise from subsets is kept only in total.
        """
        columns = {"label": self.labels, "target": self.targets}
        if column not in columns:
            raise MetricError(f"Cannot group queries by {column!r}. {suggest(column, columns)}")
        self._record.column(next(iter(self.per_query), SCORE), by_query=True)
        groups = np.array(columns[column])
        if groups.dtype.kind == "f":
            raise MetricError(f"The {column}s of {self.bench_id} are no classes. Use per_query.")
        return {int(group): self._part(groups == group) for group in np.unique(groups)}

    def _part(self, rows: np.ndarray) -> "BenchmarkResult":
        record = self._record
        columns = {key: self._record.column(key)[rows] for key in record.per_query}
        noisy = {output.metric for output in record.outputs.values() if output.noise}
        outputs = {key: record.outputs[key].model_copy(update={"noise": None}) for key in columns}
        changes = {
            "values": {key: mean(values) for key, values in columns.items()},
            "ci": {
                key: None if outputs[key].metric in noisy else mean_interval(values)
                for key, values in columns.items()
            },
            "per_query": {key: values.tolist() for key, values in columns.items()},
            "outputs": outputs,
        }
        for name in ("query_ids", "labels", "targets"):
            changes[name] = np.array(getattr(record, name))[rows].tolist()
        return BenchmarkResult(record.model_copy(update=changes))

    def worst(self, n: int = 10, key: str = SCORE) -> list[dict[str, float]]:
        """Return the ``query_id``, ``label``, ``target`` and `key` of the `n` worst queries.

        Where a key has no direction, as in model randomization, the furthest from 0 is the worst.
        """
        if not isinstance(n, int | np.integer) or n < 0:
            raise MetricError(f"n must be a whole number of 0 or more, not {n!r}.")
        values = self._record.column(key, by_query=True)
        direction = self.higher_is_better[key]
        merit = -np.abs(values) if direction is None else values if direction else -values
        return [
            {
                "query_id": self.query_ids[row],
                "label": self.labels[row],
                "target": self.targets[row],
                key: float(values[row]),
            }
            for row in np.lexsort((np.array(self.query_ids), merit))[:n]
        ]

    def to_dict(self) -> dict[str, Any]:
        """Return plain data. Each of its ``values`` is also at the top, if that name is free."""
        return {**self._record.values, **self._record.model_dump(mode="json")}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> "BenchmarkResult":
        """Read what `to_dict` returned, or one entry of ``tdahub evaluate --json``."""
        return BenchmarkResult(parse(ResultRecord, data, "The data"))

    def to_json(self, path: str | Path | None = None) -> str:
        """Return the result as JSON, and write it to `path` if there is one."""
        return write_json(self.to_dict(), path)

    @classmethod
    def from_json(cls, path: str | Path) -> "BenchmarkResult":
        """Read what `to_json` wrote. It can be compared with others, as a new result can."""
        return BenchmarkResult(parse(ResultRecord, read_json(path), str(path)))
