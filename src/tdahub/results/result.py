"""The result of one explainer on one benchmark."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import ConfigDict, Field, TypeAdapter, with_config

from tdahub._version import __version__
from tdahub.errors import MetricError, suggest, whole_number
from tdahub.metrics import TaskType
from tdahub.metrics.intervals import Interval, mean_interval
from tdahub.metrics.outputs import SCORE, Output
from tdahub.metrics.repeats import summarise
from tdahub.results import glossary, layout, pages, stored
from tdahub.results.layout import Cell
from tdahub.results.stored import FORMAT_VERSION
from tdahub.results.verdict import Verdict


@with_config(ConfigDict(allow_inf_nan=False))
@dataclass(eq=False, repr=False, kw_only=True)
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
    peak_bytes, peak_gpu_bytes
        After ``compare(cost=True)``, the most memory that the run took beyond what was in use at
        its start, in this process and on its CUDA devices. None where it was not measured.
    stored_bytes_per_row
        The explainer's ``stored_bytes`` divided by the training rows, or None if it stores nothing.
    caveats
        Why the score is in doubt, such as a solver that did not converge, or a cache entry whose
        code has changed.
    bench_id, task, fingerprint, repo_id, commit, shipped
        The benchmark. One with no `commit` that is not `shipped` with tdahub is a local build.
    hardware, tdahub_version, stored
        What the method ran on and with, and whether this result was read from the benchmark.
    ranked
        False for a diagnostic, on which no score is the best.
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

    format_version: int = FORMAT_VERSION
    outputs: dict[str, Output]
    seconds: float
    setup_seconds: float | None = None
    seconds_per_query: float | None = None
    peak_bytes: int | None = None
    peak_gpu_bytes: int | None = None
    stored_bytes_per_row: float | None = None
    bench_id: str
    task: str
    label: str = ""  # the heading of its column
    summary: str = ""  # what the task says its score is
    ranked: bool
    fingerprint: str
    recipe: str | None = None  # a hash that builds share if they differ only by their seeds
    credit: str | None = None  # who computed the truth, if it was imported
    repo_id: str | None
    commit: str | None
    shipped: bool = False
    split: str
    max_eval_n: int | None
    eval_seed: int
    explainer: str | None = None
    expl_kwargs: dict[str, Any] = field(default_factory=dict)
    cached: bool = False
    models_trained: int | None = None
    caveats: list[str] = field(default_factory=list)
    repeats: int = 1
    reducer: str = "mean"
    seed: int | None = None
    trials: list[dict[str, Any]] = field(default_factory=list)
    at_edge: list[str] = field(default_factory=list)  # tuned to an end of their grid
    audit: Verdict | None = None
    tdahub_version: str = __version__
    hardware: str | None = None
    stored: bool = False
    query_ids: list[int]
    labels: list[int] | list[float]
    targets: list[int] | list[float]
    _sample: Annotated[Any, Field(exclude=True)] = None  # a `gallery.Sample`

    def __getitem__(self, key: str) -> float:
        return self.outputs[key].value

    def __iter__(self) -> Iterator[str]:
        return iter(self.outputs)

    def __len__(self) -> int:
        return len(self.outputs)

    def __getstate__(self) -> dict[str, Any]:
        # A result that leaves its process must not take the model and the data with it.
        return vars(self) | {"_sample": None}

    @property
    def ci(self) -> dict[str, Interval | None]:
        return {key: output.interval for key, output in self.outputs.items()}

    @property
    def per_query(self) -> dict[str, torch.Tensor]:
        return {key: torch.tensor(o.values) for key, o in self.outputs.items() if o.per_query}

    @property
    def higher_is_better(self) -> dict[str, bool | None]:
        return {key: output.higher_is_better for key, output in self.outputs.items()}

    @property
    def metric(self) -> str | None:
        return self.outputs[SCORE].metric if SCORE in self.outputs else None

    @property
    def n_queries(self) -> int:
        return len(self.query_ids)

    @property
    def merit(self) -> float:
        """The score, signed so that more is better."""
        return -self[SCORE] if self.outputs[SCORE].higher_is_better is False else self[SCORE]

    @property
    def is_timed(self) -> bool:
        """Whether `seconds` is the method's cost. The time to read attributions is not."""
        return self.explainer is not None and not self.cached

    @property
    def measure(self) -> str:
        """What the score is, in words."""
        return glossary.in_a_sentence(self.summary) or glossary.metric_words(self.metric or SCORE)

    @property
    def scored_on(self) -> str:
        """What was scored, such as "200 test queries"."""
        if self.task == TaskType.MISLABELING_DETECTION:
            return f"training rows of the {self.split} split"
        return f"{self.n_queries:,} {self.split} {'query' if self.n_queries == 1 else 'queries'}"

    def is_on_curve(self, key: str) -> bool:
        """Return whether `key` is a point ``curve@x`` of removal or selection."""
        return "@" in key and self.outputs[key].metric in glossary.CURVE_SIZES

    @cached_property
    def sorted_ids(self) -> np.ndarray:
        return np.sort(self.query_ids)

    def sorted_output(self, key: str) -> Output:
        """Return the output of `key` in the order of the query ids, in which results are paired."""
        if key not in self.outputs:
            raise MetricError(f"This result has no key {key!r}. {suggest(key, self)}")
        return self._sorted_outputs[key]

    @cached_property
    def _sorted_outputs(self) -> dict[str, Output]:
        order = np.argsort(self.query_ids)
        return {
            key: replace(output, values=output.values[order]) if output.per_query else output
            for key, output in self.outputs.items()
        }

    def __repr__(self) -> str:
        parts = [self.bench_id]
        for key, value in self.items():
            ci = self.ci[key]
            parts.append(f"{key}={value:.4g}" + (f" [{ci[0]:.4g}, {ci[1]:.4g}]" if ci else ""))
        return f"BenchmarkResult({', '.join(parts + self.caveats)})"

    def _repr_html_(self) -> str:
        name = (self.explainer or "attributions").rpartition(".")[2] + " ‡" * bool(self.caveats)
        outputs = {key: o for key, o in self.outputs.items() if not self.is_on_curve(key)}
        header = ["explainer", *outputs]
        row = [Cell(name), *(Cell("", o.value, o.interval) for o in outputs.values())]
        if self.is_timed:
            header.append("seconds")
            row.append(Cell(layout.seconds(self.seconds)))
        notes = [f"Score: {self.measure}, on {self.scored_on}. Brackets hold 95 % intervals."]
        notes += [f"‡ {caveat}." for caveat in self.caveats]
        notes += [self.audit.note_on()] if self.audit else []
        return pages.to_html(layout.Layout(self.bench_id, header, layout.scaled([row]), notes))

    def by(self, column: str = "label") -> dict[int, "BenchmarkResult"]:
        """Return the per-query keys for each value of `column`, ``"label"`` or ``"target"``.

        The groups have no intervals for LDS, whose noise from subsets is kept only in total.
        """
        columns = {"label": self.labels, "target": self.targets}
        if column not in columns:
            raise MetricError(f"Cannot group queries by {column!r}. {suggest(column, columns)}")
        self._by_query(next(iter(self.per_query), SCORE))
        groups = np.array(columns[column])
        if groups.dtype.kind == "f":
            raise MetricError(f"The {column}s of {self.bench_id} are no classes. Use per_query.")
        return {int(group): self._part(groups == group) for group in np.unique(groups)}

    def _part(self, rows: np.ndarray) -> "BenchmarkResult":
        noisy = {output.metric for output in self.outputs.values() if output.noise}
        outputs = {}
        for key, output in self.outputs.items():
            if output.per_query:
                values = output.values[rows]
                interval = None if output.metric in noisy else mean_interval(values)
                outputs[key] = replace(output, values=values, noise=None, interval=interval)
        return self._with(outputs, rows)

    def first(self, max_eval_n: int | None) -> "BenchmarkResult":
        """Return what a run on the first `max_eval_n` queries gives, without its time."""
        if max_eval_n is None or max_eval_n >= self.n_queries:
            return self
        self._by_query(SCORE)
        rows = np.arange(whole_number("max_eval_n", max_eval_n, 1))
        places, outputs = np.sort(np.searchsorted(self.sorted_ids, self.query_ids)[rows]), {}
        for key, output in self.outputs.items():
            if output.noise and output.noise.by_query is None:
                raise MetricError(
                    f"This result came from JSON, which keeps the noise of all {self.n_queries:,} "
                    "queries only in total. Use them all."
                )
            if output.per_query:
                noise = output.noise and output.noise.of_some(places)
                outputs[key] = replace(output, values=output.values[rows], noise=noise)
        outputs = summarise([outputs])
        for key, output in outputs.items():
            output.interval = output.interval if self.ci.get(key) else None
        return replace(self._with(outputs, rows), max_eval_n=int(max_eval_n), cached=True)

    def _with(self, outputs: dict[str, Output], rows: np.ndarray) -> "BenchmarkResult":
        columns = {
            name: np.array(getattr(self, name))[rows].tolist()
            for name in ("query_ids", "labels", "targets")
        }
        return replace(self, outputs=outputs, _sample=None, **columns)

    def _by_query(self, key: str) -> np.ndarray:
        if not self.sorted_output(key).per_query:
            raise MetricError(f"On {self.task}, {key} is one number, with no value for each query.")
        if self.task == TaskType.MISLABELING_DETECTION:
            raise MetricError(f"{self.task} has no queries to tell apart.")
        return self.outputs[key].values

    def worst(self, n: int = 10, key: str = SCORE) -> list[dict[str, float]]:
        """Return the ``query_id``, ``label``, ``target`` and `key` of the `n` worst queries.

        Where a key has no direction, as in model randomization, the furthest from 0 is the worst.
        """
        if not isinstance(n, int | np.integer) or n < 0:
            raise MetricError(f"n must be a whole number of 0 or more, not {n!r}.")
        values = self._by_query(key)
        direction = self.higher_is_better[key]
        merit = {True: values, False: -values, None: -np.abs(values)}[direction]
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
        data = _schema().dump_python(self, mode="json")
        data |= {"values": dict(self), "ci": {}, "per_query": {}}
        for key, output in data["outputs"].items():
            data["ci"][key], values = output.pop("interval"), output.pop("values")
            if output.pop("per_query"):
                data["per_query"][key] = values
            if output["noise"] and not output["noise"]["share"]:
                del output["noise"]["share"]
        return {**self, **data, "audit": self.audit and self.audit.to_dict()}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> "BenchmarkResult":
        """Read `data` that `to_dict` returned, or one entry of ``tdahub evaluate --json``."""
        return result_from(data, "The data")

    def to_json(self, path: str | Path | None = None) -> str:
        """Return the result as JSON, and write it to `path` if there is one."""
        return stored.write_json(self.to_dict(), path)

    @classmethod
    def from_json(cls, path: str | Path) -> "BenchmarkResult":
        """Read what `to_json` wrote to `path`. It can be compared with others, as a new one can."""
        return result_from(stored.read_json(path), str(path))


def result_from(data: Any, where: str) -> BenchmarkResult:
    """Read what `to_dict` returned. Errors call it `where`."""
    with stored.reading(data, "result", where):
        outputs = {}
        for key, value in data["values"].items():
            by_query = data["per_query"].get(key)
            numbers = {"values": by_query or [value], "per_query": bool(by_query)}
            outputs[key] = data["outputs"][key] | numbers | {"interval": data["ci"][key]}
        result = _schema().validate_python({**data, "outputs": outputs, "_sample": None})
        columns = [result.labels, result.targets, *data["per_query"].values()]
        if not result.query_ids or any(len(column) != result.n_queries for column in columns):
            raise ValueError("labels, targets and per_query need one entry for each of query_ids")
        for key, output in result.outputs.items():
            if not math.isclose(output.value, data["values"][key], rel_tol=1e-9, abs_tol=1e-12):
                raise ValueError(f"the value of {key} is not the finite mean of its per_query")
            if output.noise and not output.noise.fits(result.n_queries):
                raise ValueError(f"the noise of {key} does not fit the queries")
    return result


@cache
def _schema() -> TypeAdapter[BenchmarkResult]:
    return TypeAdapter(BenchmarkResult)
