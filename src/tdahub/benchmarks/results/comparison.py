"""Several explainers on one benchmark, and which of their gaps are more than noise."""

from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tdahub.benchmarks.core.loaded import LoadedBenchmark
from tdahub.benchmarks.results import reporting
from tdahub.benchmarks.results.compared import Compared, paired
from tdahub.benchmarks.results.result import BenchmarkResult
from tdahub.benchmarks.results.result_file import (
    ComparisonRecord,
    ResultRecord,
    parse,
    read_json,
    write_json,
    write_output,
)
from tdahub.config.names import suggest
from tdahub.errors import ConfigError, MetricError
from tdahub.metrics.outputs import SCORE

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Comparison:
    """Results on the same queries of the same benchmark, new or read from JSON.

    Attributes
    ----------
    results
        Name -> result.
    refusals
        Name -> why that explainer has no result.
    baselines
        The names of the trivial baselines among them.
    reference
        The name that pairwise metrics compared the others with.
    """

    def __init__(
        self,
        results: Mapping[str, BenchmarkResult],
        refusals: Mapping[str, str] | None = None,
        *,
        baselines: Iterable[str] = (),
        reference: str | None = None,
    ) -> None:
        self.results = dict(results)
        self.refusals = dict(refusals or {})
        self.baselines = tuple(baselines)
        self.reference = reference
        for name in self.results:
            _check_comparable(self.results, next(iter(self.results)), name)
        # Says what the table is of, where every explainer refused.
        self._bench: LoadedBenchmark | None = None

    @property
    def _compared(self) -> Compared:
        records = {name: result._record for name, result in self.results.items()}
        samples = {name: result._sample for name, result in self.results.items() if result._sample}
        return Compared(
            records, self.refusals, self.baselines, self.reference, samples, self._bench
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return comparison_from_dict, (self.to_dict(), "The comparison")

    def difference(self, a: str, b: str, key: str = SCORE) -> tuple[float, float, float]:
        """Return ``(mean, low, high)`` of `a` minus `b`: a 95 % interval, paired by query."""
        first, second = self._result(a), self._result(b)
        gap, interval = paired(first._record, second._record, key)
        if interval is None:
            raise MetricError(
                f"{key} has no interval on these {first.n_queries} queries of {first.task}, so its "
                f"difference, {gap:.4g}, has none."
            )
        return gap, *interval

    def _result(self, name: str) -> BenchmarkResult:
        if name in self.refusals:
            raise MetricError(f"{name} has no result: {self.refusals[name]}")
        if name not in self.results:
            raise MetricError(f"{name!r} is not in this comparison. {suggest(name, self.results)}")
        return self.results[name]

    @cached_property
    def ranks(self) -> dict[str, int]:
        """Name -> rank by score, best first, such as 1, 1, 3. Empty if the task is never ranked.

        Going down the scores, a method shares the current rank unless one that holds it beats it
        beyond noise.
        """
        return self._compared.ranks

    def to_dict(self) -> dict[str, Any]:
        record = ComparisonRecord(
            results={name: result.to_dict() for name, result in self.results.items()},
            refusals=self.refusals,
            baselines=list(self.baselines),
            reference=self.reference,
        )
        return {**record.model_dump(), "ranks": dict(self.ranks)}

    def to_json(self, path: str | Path | None = None) -> str:
        """Return everything as JSON, and write it to `path` if there is one."""
        return write_json(self.to_dict(), path)

    @classmethod
    def from_json(cls, path: str | Path) -> "Comparison":
        """Read what `to_json` wrote."""
        return comparison_from_dict(read_json(path), str(path))

    def to_csv(self, path: str | Path | None = None) -> str:
        """Return the table as CSV, and write it to `path` if there is one."""
        return comparison_table([self], "csv", path)

    def to_markdown(self, path: str | Path | None = None) -> str:
        """Return the table as Markdown, and write it to `path` if there is one."""
        return comparison_table([self], "markdown", path)

    def to_latex(self, path: str | Path | None = None) -> str:
        """Return the table as LaTeX, and write it to `path` if there is one."""
        return comparison_table([self], "latex", path)

    def to_html(self, path: str | Path) -> None:
        """Write the table and its pictures as one self-contained page."""
        write_output(reporting.report([self._compared]), path)

    def plot(self, kind: str = "scores") -> "Figure":
        """Draw the scores with their intervals, or another `kind` of picture."""
        return reporting.plot(self._compared, kind)

    def __repr__(self) -> str:
        return comparison_table([self], "text")

    def _repr_html_(self) -> str:
        return comparison_table([self], "html")


def comparison_table(
    comparisons: Iterable[Comparison], format: str = "markdown", path: str | Path | None = None
) -> str:
    """Return one table of explainers by benchmarks, and write it to `path` if there is one.

    Parameters
    ----------
    comparisons
        One for each benchmark. Explainers of the same name share a row.
    format
        ``"markdown"``, ``"latex"``, ``"csv"``, ``"html"`` or ``"text"``.
    """
    given = list(comparisons) if isinstance(comparisons, Iterable) else []
    if not given or not all(isinstance(comparison, Comparison) for comparison in given):
        raise ConfigError(
            "comparison_table needs a list with a Comparison for each benchmark. Make one of "
            'results with Comparison({"name": result}).'
        )
    return write_output(reporting.render([each._compared for each in given], format), path)


def comparison_from_dict(data: Any, where: str) -> Comparison:
    record = parse(ComparisonRecord, data, where)
    results = {
        name: BenchmarkResult(parse(ResultRecord, result, f"{where}, at {name},"))
        for name, result in record.results.items()
    }
    return Comparison(
        results, record.refusals, baselines=record.baselines, reference=record.reference
    )


def _check_comparable(results: Mapping[str, BenchmarkResult], a: str, b: str) -> None:
    first, second = results[a], results[b]
    if not isinstance(second, BenchmarkResult):
        raise MetricError(f"{b} must be a BenchmarkResult, not a {type(second).__name__}.")
    if first.fingerprint != second.fingerprint:
        raise MetricError(
            f"{a} and {b} come from different benchmarks: {first.bench_id} has the fingerprint "
            f"{first.fingerprint[:12]}, and {second.bench_id} {second.fingerprint[:12]}. Evaluate "
            "both on one bundle."
        )
    if first.split != second.split or sorted(first.query_ids) != sorted(second.query_ids):
        raise MetricError(
            f"{a} and {b} were scored on different queries: {first.n_queries} of the "
            f"{first.split} split and {second.n_queries} of the {second.split} split. Use the same "
            "split, max_eval_n and eval_seed."
        )
