"""What pictures show, from the few rows of attributions that each result keeps."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from tdahub.benchmarks.core.loaded import LoadedBenchmark
from tdahub.benchmarks.core.rows import Queries
from tdahub.data.text.examples import TextExamples
from tdahub.metrics import RelevanceTruth, SubsetTruth
from tdahub.metrics.builtin.correlations import subset_sums
from tdahub.metrics.builtin.retrieval import detection_curve
from tdahub.metrics.truth import Truth, left_out
from tdahub.results.gallery import Example, Pictures, Strip, caption, extremes, prose

_QUERIES, _EXTREMES = 4, 5
_CURVE_POINTS = 501


@dataclass(frozen=True, eq=False)
class FirstQueries:
    """One explainer's attributions ``[B, N]`` for the first queries, as a `gallery.Sample`."""

    bench: LoadedBenchmark
    queries: Queries
    rows: Tensor

    @property
    def description(self) -> str | None:
        return self.bench.card.description

    @cached_property
    def _truth(self) -> Truth:
        return self.bench.ground_truth(self.queries)

    @property
    def _has_queries(self) -> bool:
        return self.bench.task.passes[0].has_queries

    @property
    def _scored(self) -> Tensor:
        """The training rows that the score is about."""
        if isinstance(self._truth, RelevanceTruth) and self._truth.scored is not None:
            return self._truth.scored.nonzero()[:, 0]
        return torch.arange(self.rows.shape[1])

    def detection(self) -> tuple[np.ndarray, np.ndarray, float] | None:
        if self._has_queries or not isinstance(self._truth, RelevanceTruth):
            return None
        flipped = self._truth.relevant[0, self._scored].numpy()
        shares = np.linspace(0, 1, min(len(flipped) + 1, _CURVE_POINTS))
        found = detection_curve(self.rows[0, self._scored].double().numpy(), flipped, shares)
        return shares, found, float(flipped.mean())

    def scatter(self) -> tuple[np.ndarray, np.ndarray, tuple[str, str]] | None:
        if not isinstance(truth := self._truth, SubsetTruth):
            return None
        predicted, measured = subset_sums(self.rows, truth.masks), truth.outcomes.mean(0).T
        axes = "summed attributions of the subset", "measured outcome"
        if (rows := left_out(truth.masks)) is not None:
            predicted, measured = self.rows[:, rows], -measured
            axes = "attribution of the row", "fall without the row"
        return _standardised(predicted.double()), _standardised(measured.double()), axes

    def strips(self) -> list[Strip]:
        return [self._strip(query) for query in range(min(len(self.rows), _QUERIES))]

    def _strip(self, query: int) -> Strip:
        examples, scored = self.bench.once(_Illustrator), self._scored
        values = self.rows[query, scored]
        mark, marked = self.bench.task.marked(self.bench, self.queries[query : query + 1])

        def example(place: int) -> Example:
            row = int(scored[place])
            return examples.train(row, float(values[place]), row in marked)

        highest, lowest, tied = extremes(values, _EXTREMES)
        top, bottom = list(map(example, highest)), list(map(example, lowest))
        asked = examples.query(self.queries, query) if self._has_queries else None
        strip = Strip(asked, top, bottom, tied, examples.are_text, mark)
        if not isinstance(self._truth, RelevanceTruth):
            return strip
        relevant = self._truth.relevant[query]
        top = [replace(each, hit=bool(relevant[each.row])) for each in top]
        return replace(strip, top=top, relevant=int(relevant[scored].sum()))


def _standardised(values: Tensor) -> np.ndarray:
    """Give each row of ``[B, M]`` mean 0 and deviation 1, so that queries can share a panel."""
    spread = values.std(1, keepdim=True)
    # Equal sums differ by rounding, which must not be blown up into a cloud.
    varies = spread > 1e-12 * values.abs().amax(1, keepdim=True)
    return torch.where(varies, (values - values.mean(1, keepdim=True)) / spread, 0).numpy().ravel()


class _Illustrator:
    """A benchmark's rows as things to look at."""

    def __init__(self, bench: LoadedBenchmark) -> None:
        self._sets = {"train": bench.data.train, "pool": bench.data.pool}
        self.are_text = isinstance(bench.data.train, TextExamples)
        # The labels as read line up with the rows only where no row was added.
        self._classes = bench.data.classes if bench.task.relabels else None

    def train(self, row: int, attribution: float, marked: bool) -> Example:
        label = self._sets["train"][row][1]
        shown = caption(self._classes["train"][row] if self._classes else label, label)
        return Example(self._content("train", row), row, shown, attribution, marked)

    def query(self, queries: Queries, place: int) -> Example:
        row = int(queries.ids[place])
        original = self._classes["pool"][row] if self._classes else queries.labels[place]
        return Example(self._content("pool", row), row, caption(original, queries.targets[place]))

    def _content(self, role: str, row: int) -> np.ndarray | str:
        if self.are_text:
            return prose(self._texts[role][row], self._sets[role].generates)
        return self._pictures(self._sets[role][row][0])

    @cached_property
    def _texts(self) -> dict[str, list[tuple[str, ...]]]:
        sets = self._sets.items()
        return {role: rows.texts for role, rows in sets if isinstance(rows, TextExamples)}

    @cached_property
    def _pictures(self) -> Pictures:
        return Pictures(self._sets["train"])
