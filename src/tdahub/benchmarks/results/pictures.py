"""What pictures show, from the few rows of attributions that each result keeps."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from tdahub.benchmarks.core.loaded import LoadedBenchmark
from tdahub.benchmarks.core.queries import Queries
from tdahub.data.text.examples import TextExamples
from tdahub.metrics import RelevanceTruth, SubsetTruth
from tdahub.metrics.builtin.detection_auc import detection_curve
from tdahub.metrics.subset_sums import subset_sums
from tdahub.metrics.truth import Truth, left_out
from tdahub.report.contents import Pictures, caption, extremes, prose
from tdahub.report.records import Detection, Example, Scatter, Scores, Series, Strip

_QUERIES, _EXTREMES = 4, 5
_CURVE_POINTS = 501


@dataclass(frozen=True, eq=False)
class Sample:
    """One explainer's attributions ``[B, N]`` for the first queries."""

    bench: LoadedBenchmark
    queries: Queries
    rows: Tensor
    name: str = ""
    baseline: bool = False

    @cached_property
    def truth(self) -> Truth:
        return self.bench.ground_truth(self.queries)

    @property
    def has_queries(self) -> bool:
        return self.bench.task.passes[0].has_queries


def shown(samples: Mapping[str, Sample], scores: Scores) -> list[Sample]:
    """Return `samples` under their names, in the order of the table."""
    entries = (entry for entry in scores.entries if entry.name in samples)
    return [replace(samples[e.name], name=e.name, baseline=e.baseline) for e in entries]


def detection(samples: Sequence[Sample]) -> Detection | None:
    curves, share = [], 0.0
    for sample in samples:
        if not sample.has_queries and isinstance(sample.truth, RelevanceTruth):
            scored = _scored(sample)
            flipped = sample.truth.relevant[0, scored].numpy()
            share = float(flipped.mean())
            shares = np.linspace(0, 1, min(len(flipped) + 1, _CURVE_POINTS))
            found = detection_curve(sample.rows[0, scored].double().numpy(), flipped, shares)
            curves.append(Series(sample.name, shares, found))
    return Detection(curves, share) if curves else None


def scatter(samples: Sequence[Sample]) -> Scatter | None:
    panels, rows = [], None
    for sample in samples:
        if isinstance(truth := sample.truth, SubsetTruth):
            predicted, measured = subset_sums(sample.rows, truth.masks), truth.outcomes.mean(0).T
            if (rows := left_out(truth.masks)) is not None:
                predicted, measured = sample.rows[:, rows], -measured
            points = (_standardised(values.double()) for values in (predicted, measured))
            panels.append(Series(sample.name, *points))
    if rows is not None:
        return Scatter(panels, "attribution of the row", "fall without the row")
    return (
        Scatter(panels, "summed attributions of the subset", "measured outcome") if panels else None
    )


def _standardised(values: Tensor) -> np.ndarray:
    """Give each row of ``[B, M]`` mean 0 and deviation 1, so that queries can share a panel."""
    spread = values.std(1, keepdim=True)
    # Equal sums differ by rounding, which must not be blown up into a cloud.
    varies = spread > 1e-12 * values.abs().amax(1, keepdim=True)
    return torch.where(varies, (values - values.mean(1, keepdim=True)) / spread, 0).numpy().ravel()


def galleries(samples: Sequence[Sample]) -> dict[str, list[Strip]]:
    """Return strips for each explainer. Baselines have them only where nothing else ran."""
    samples = [sample for sample in samples if not sample.baseline] or samples
    if not samples:
        return {}
    bench = samples[0].bench
    examples = (_Texts if isinstance(bench.data.train, TextExamples) else _Tensors)(bench)
    return {
        sample.name: [_strip(examples, sample, row) for row in range(len(sample.rows))[:_QUERIES]]
        for sample in samples
    }


def _scored(sample: Sample) -> Tensor:
    """Return the training rows that the score is about."""
    if isinstance(sample.truth, RelevanceTruth) and sample.truth.scored is not None:
        return sample.truth.scored.nonzero()[:, 0]
    return torch.arange(sample.rows.shape[1])


def _strip(examples: "_Examples", sample: Sample, query: int) -> Strip:
    scored = _scored(sample)
    values = sample.rows[query, scored]
    mark, marked = sample.bench.task.marked(sample.bench, sample.queries[query : query + 1])
    *places, tied = extremes(values, _EXTREMES)
    ends = [
        [
            examples.train(int(scored[at]), float(values[at]), int(scored[at]) in marked)
            for at in end
        ]
        for end in places
    ]
    asked = examples.query(sample.queries, query) if sample.has_queries else None
    strip = Strip(asked, ends[0], ends[1], tied, isinstance(examples, _Texts), mark)
    if not isinstance(sample.truth, RelevanceTruth):
        return strip
    relevant = sample.truth.relevant[query]
    top = [replace(example, hit=bool(relevant[example.row])) for example in strip.top]
    return replace(strip, top=top, relevant=int(relevant[scored].sum()))


class _Examples(ABC):
    """A benchmark's rows as things to look at."""

    def __init__(self, bench: LoadedBenchmark) -> None:
        self._sets = {"train": bench.data.train, "pool": bench.data.pool}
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

    @abstractmethod
    def _content(self, role: str, row: int) -> np.ndarray | str: ...


class _Texts(_Examples):
    @cached_property
    def _texts(self) -> dict[str, list[tuple[str, ...]]]:
        sets = self._sets.items()
        return {role: rows.texts for role, rows in sets if isinstance(rows, TextExamples)}

    def _content(self, role: str, row: int) -> str:
        return prose(self._texts[role][row], self._sets[role].generates)


class _Tensors(_Examples):
    def __init__(self, bench: LoadedBenchmark) -> None:
        super().__init__(bench)
        self._pictures = Pictures(bench.data.train)

    def _content(self, role: str, row: int) -> np.ndarray | str:
        return self._pictures(self._sets[role][row][0])
