"""What an audit found."""

import textwrap

from tdahub.benchmarks.core.verdict import Verdict
from tdahub.benchmarks.results.comparison import Comparison
from tdahub.benchmarks.results.result import BenchmarkResult


class Audit:
    """The outcome of `Benchmark.audit`.

    Attributes
    ----------
    passed
        Whether the truth is causal, and a built-in method beats every trivial score beyond noise.
    reasons
        Sentences that say why it passed, or what went wrong.
    scores
        Name -> result on the test split: of the best method, of the best of each trivial family,
        and of ``best_query_blind``, a ranking made from the truth that is the same for all queries.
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
        self.passed, self.reasons = _verdict.passed, list(_verdict.reasons)
        self.scores, self.figures = dict(_comparison.results), dict(_verdict.figures)

    def __repr__(self) -> str:
        figures = ", ".join(f"{name} {value:.3f}" for name, value in self.figures.items())
        lines = [f"The audit {self._verdict.word}.", *self.reasons, *filter(None, [figures])]
        wrapped = [textwrap.fill(line, 100, subsequent_indent="  ") for line in lines]
        return "\n".join([repr(self._comparison), *wrapped])
