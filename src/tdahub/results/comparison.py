"""Several explainers on one benchmark or on several, as users get them."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import TypeAdapter

from tdahub.errors import ConfigError, MetricError, suggest
from tdahub.metrics.outputs import SCORE
from tdahub.results import report, stored, tables
from tdahub.results.result import BenchmarkResult, result_from
from tdahub.results.standings import Score, Standings

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class _Tables:
    """What is written of a comparison, whose `_columns` are its benchmarks."""

    _columns: dict[str, Standings]

    def to_dict(self) -> dict[str, Any]:
        raise NotImplementedError

    def to_json(self, path: str | Path | None = None) -> str:
        """Return everything as JSON, and write it to `path` if there is one."""
        return stored.write_json(self.to_dict(), path)

    def table(self, format: str = "markdown", path: str | Path | None = None) -> str:
        """Return the table, and write it to `path` if there is one.

        `format` is ``"markdown"``, ``"latex"``, ``"csv"``, ``"html"`` or ``"text"``.
        """
        return stored.write_output(tables.render(list(self._columns.values()), format), path)

    def to_html(self, path: str | Path) -> None:
        """Write the tables and pictures as one page at `path`. Pictures are of the first seed."""
        stored.write_output(report.report_html(list(self._columns.values())), path)

    def __repr__(self) -> str:
        return self.table("text")

    def _repr_html_(self) -> str:
        return self.table("html")


class Comparison(_Tables):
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
        _untitled: str = Standings.untitled,
    ) -> None:
        self.results, self.refusals = dict(results), dict(refusals or {})
        self.baselines, self.reference = tuple(baselines), reference
        self._standings = Standings(
            [self.results], self.refusals, self.baselines, reference, _untitled
        )
        self._columns = {"": self._standings}

    def difference(self, a: str, b: str, key: str = SCORE) -> tuple[float, float, float]:
        """Return ``(mean, low, high)`` of `a` minus `b` in `key`: a paired 95 % interval."""
        return _with_interval(_having(self._standings, a, b).gap(a, b, key), key)

    @property
    def ranks(self) -> dict[str, int]:
        """Name -> one plus the number of methods that beat it beyond noise, best score first.

        It is empty if the task is never ranked.
        """
        return dict(self._standings.ranks)

    def to_dict(self) -> dict[str, Any]:
        """Return plain data: each result, the refusals and the ranks."""
        return {
            "format_version": stored.FORMAT_VERSION,
            "results": {name: result.to_dict() for name, result in self.results.items()},
            "refusals": dict(self.refusals),
            "baselines": list(self.baselines),
            "reference": self.reference,
            "ranks": self.ranks,
        }

    @classmethod
    def from_json(cls, path: str | Path) -> "Comparison":
        """Read what `to_json` wrote to `path`."""
        return _comparison_from(stored.read_json(path), str(path))

    def to_csv(self, path: str | Path | None = None) -> str:
        """Return the table as CSV, and write it to `path` if there is one."""
        return self.table("csv", path)

    def to_markdown(self, path: str | Path | None = None) -> str:
        """Return the table as Markdown, and write it to `path` if there is one."""
        return self.table("markdown", path)

    def to_latex(self, path: str | Path | None = None) -> str:
        """Return the table as LaTeX, and write it to `path` if there is one."""
        return self.table("latex", path)

    def plot(self, kind: str = "scores") -> "Figure":
        """Draw the scores with their intervals, or another `kind` of picture.

        The others are ``"detection"``, ``"scatter"``, ``"curves"`` and ``"gallery"``.
        For names in a script that matplotlib's font lacks, set ``rcParams["font.family"]``.
        """
        return report.plot(self._standings, kind)


class SuiteComparison(_Tables):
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
        self._columns = {name: _pooled(seeds) for name, seeds in self.comparisons.items()}

    def score(self, benchmark: str, name: str, key: str = SCORE) -> tuple[float, float, float]:
        """Return ``(mean, low, high)`` of `key` for `name` on `benchmark`: a 95 % interval."""
        return _with_interval(_having(self._column(benchmark), name).score(name, key), key)

    def difference(
        self, benchmark: str, a: str, b: str, key: str = SCORE
    ) -> tuple[float, float, float]:
        """Return ``(mean, low, high)`` of `a` minus `b` in `key` on `benchmark`, paired by seed."""
        return _with_interval(_having(self._column(benchmark), a, b).gap(a, b, key), key)

    @property
    def ranks(self) -> dict[str, dict[str, int]]:
        """Benchmark -> name -> rank, as in `Comparison.ranks`."""
        return {name: dict(column.ranks) for name, column in self._columns.items()}

    @property
    def overall(self) -> dict[str, tuple[float, float, float]]:
        """Name -> ``(mean, best, worst)`` of its places on the ranked benchmarks, first to last.

        Methods with no result on a benchmark share its last places. `best` and `worst` are what
        the paired tests allow. It is empty unless several benchmarks are ranked.
        """
        return dict(tables.overall(list(self._columns.values())))

    def plot(self, benchmark: str, kind: str = "scores") -> "Figure":
        """Draw a `kind` of `Comparison.plot`, with the pooled scores of one `benchmark`."""
        return report.plot(self._column(benchmark), kind)

    def _column(self, benchmark: str) -> Standings:
        if benchmark not in self._columns:
            hint = suggest(benchmark, self._columns)
            raise MetricError(f"{benchmark!r} is not in this comparison. {hint}")
        return self._columns[benchmark]

    def to_dict(self) -> dict[str, Any]:
        """Return plain data: every seed's comparison, the pooled ``scores``, and ``overall``."""
        return {
            "format_version": stored.FORMAT_VERSION,
            "comparisons": {
                name: [each.to_dict() for each in seeds] for name, seeds in self.comparisons.items()
            },
            "scores": {
                benchmark: {name: _plain_scores(column, name) for name in column.runs}
                for benchmark, column in self._columns.items()
            },
            "overall": self.overall,
        }

    @classmethod
    def from_json(cls, path: str | Path) -> "SuiteComparison":
        """Read what `to_json` wrote to `path`."""
        data = stored.read_json(path)
        with stored.reading(data, "suite comparison", str(path)):
            columns = {
                name: [_comparison_from(each, f"{path}, at {name},") for each in seeds]
                for name, seeds in data["comparisons"].items()
            }
            if not columns or not all(columns.values()):
                raise ValueError("it lacks comparisons")
        return SuiteComparison(columns)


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
    return stored.write_output(tables.render([each._standings for each in given], format), path)


def _pooled(seeds: Sequence[Comparison]) -> Standings:
    first = seeds[0]._standings
    refusals = {name: reason for seed in seeds for name, reason in seed.refusals.items()}
    results = [seed.results for seed in seeds]
    return Standings(results, refusals, first.baselines, first.reference, first.untitled)


def _having(standings: Standings, *names: str) -> Standings:
    for name in names:
        if name in standings.refusals:
            raise MetricError(f"{name} has no result: {standings.refusals[name]}")
        if name not in standings.runs:
            raise MetricError(
                f"{name!r} is not in this comparison. {suggest(name, standings.runs)}"
            )
    return standings


def _with_interval(estimate: Score, key: str) -> tuple[float, float, float]:
    if estimate.interval is None:
        raise MetricError(f"{key} has no interval here. The value is {estimate.value:.4g}.")
    return estimate.value, *estimate.interval


def _plain_scores(standings: Standings, name: str) -> dict[str, Any]:
    scores = {key: standings.score(name, key) for key in standings.keys(name)}
    return {
        "values": {key: score.value for key, score in scores.items()},
        "ci": {key: score.interval for key, score in scores.items()},
        "rank": standings.ranks.get(name),
        "caveats": standings.caveats(name),
    }


def _comparison_from(data: Any, where: str) -> Comparison:
    with stored.reading(data, "comparison", where):
        listed = data["results"].items()
        results = {name: result_from(result, f"{where}, at {name},") for name, result in listed}
        refusals, baselines, reference = TypeAdapter(
            tuple[dict[str, str], list[str], str | None]
        ).validate_python([data["refusals"], data["baselines"], data["reference"]])
    return Comparison(results, refusals, baselines=baselines, reference=reference)
