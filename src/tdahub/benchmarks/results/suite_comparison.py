"""Several explainers on several benchmarks, each perhaps under several card seeds."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tdahub.benchmarks.results import reporting
from tdahub.benchmarks.results.compared import Compared
from tdahub.benchmarks.results.comparison import Comparison, comparison_from_dict
from tdahub.benchmarks.results.pooled import pooled
from tdahub.benchmarks.results.result_file import (
    SuiteRecord,
    parse,
    read_json,
    write_json,
    write_output,
)
from tdahub.config.names import suggest
from tdahub.errors import MetricError
from tdahub.metrics.outputs import SCORE

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class SuiteComparison:
    """What `compare_suite` returns: the table for a paper.

    With several card seeds a score is their mean. Its interval, and the paired test behind a rank
    or a `difference`, then include the spread between seeds.

    Attributes
    ----------
    comparisons
        Benchmark -> a `Comparison` for each card seed.
    """

    comparisons: dict[str, list[Comparison]]

    def __init__(self, comparisons: Mapping[str, Sequence[Comparison]]) -> None:
        self.comparisons = {name: list(seeds) for name, seeds in comparisons.items()}
        self._columns = {
            name: pooled([each._compared for each in seeds])
            for name, seeds in self.comparisons.items()
        }

    def __reduce__(self) -> tuple[Any, ...]:
        return SuiteComparison, (self.comparisons,)

    def score(self, benchmark: str, name: str, key: str = SCORE) -> tuple[float, float, float]:
        """Return ``(mean, low, high)`` of one explainer: a 95 % interval."""
        record = self._column(benchmark, key, name).records[name]
        return _with_interval(record.values[key], record.ci[key], key)

    def difference(
        self, benchmark: str, a: str, b: str, key: str = SCORE
    ) -> tuple[float, float, float]:
        """Return ``(mean, low, high)`` of `a` minus `b`, paired by seed and by query."""
        return _with_interval(*self._column(benchmark, key, a, b).gap(a, b, key), key)

    @property
    def ranks(self) -> dict[str, dict[str, int]]:
        """Benchmark -> name -> rank, as in `Comparison.ranks`."""
        return {name: dict(column.ranks) for name, column in self._columns.items()}

    def _column(self, benchmark: str, key: str, *names: str) -> Compared:
        if benchmark not in self._columns:
            hint = suggest(benchmark, self._columns)
            raise MetricError(f"{benchmark!r} is not in this comparison. {hint}")
        for comparison in self.comparisons[benchmark]:
            for result in map(comparison._result, names):
                if key not in result:
                    raise MetricError(f"This result has no key {key!r}. {suggest(key, result)}")
        return self._columns[benchmark]

    def table(self, format: str = "markdown", path: str | Path | None = None) -> str:
        """Return the table, and write it to `path` if there is one.

        `format` is ``"markdown"``, ``"latex"``, ``"csv"``, ``"html"`` or ``"text"``.
        """
        return write_output(reporting.render(list(self._columns.values()), format), path)

    def to_html(self, path: str | Path) -> None:
        """Write the tables and pictures as one page. Galleries are of the first seed."""
        write_output(reporting.report(list(self._columns.values())), path)

    def plot(self, benchmark: str, kind: str = "scores") -> "Figure":
        """Draw as `Comparison.plot` does, with the pooled scores of one `benchmark`."""
        return reporting.plot(self._column(benchmark, SCORE), kind)

    def to_dict(self) -> dict[str, Any]:
        """Return plain data: every seed's comparison, and the pooled ``scores``."""
        comparisons = {
            name: [each.to_dict() for each in seeds] for name, seeds in self.comparisons.items()
        }
        scores = {
            bench: {
                name: {"values": r.values, "ci": r.ci, "rank": column.ranks.get(name)}
                for name, r in column.records.items()
            }
            for bench, column in self._columns.items()
        }
        return {**SuiteRecord(comparisons=comparisons).model_dump(), "scores": scores}

    def to_json(self, path: str | Path | None = None) -> str:
        """Return everything as JSON, and write it to `path` if there is one."""
        return write_json(self.to_dict(), path)

    @classmethod
    def from_json(cls, path: str | Path) -> "SuiteComparison":
        """Read what `to_json` wrote."""
        stored = parse(SuiteRecord, read_json(path), str(path)).comparisons
        return SuiteComparison(
            {
                name: [comparison_from_dict(each, f"{path}, at {name},") for each in seeds]
                for name, seeds in stored.items()
            }
        )

    def __repr__(self) -> str:
        return self.table("text")

    def _repr_html_(self) -> str:
        return self.table("html")


def _with_interval(
    value: float, interval: tuple[float, float] | None, key: str
) -> tuple[float, float, float]:
    if interval is None:
        raise MetricError(f"{key} has no interval here. Its value is {value:.4g}.")
    return value, *interval
