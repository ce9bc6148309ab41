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
from tdahub.report.records import Detection, Example, Scatter, Scores, Series, Strip

_QUERIES, _EXTREMES = 4, 5
_MAX_SIDE, _MAX_CHARACTERS = 128, 300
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
    ends, tied = [], False
    for descending in (True, False):
        ordered, places = values.sort(descending=descending, stable=True)
        tied |= len(values) > _EXTREMES and bool(ordered[_EXTREMES - 1] == ordered[_EXTREMES])
        rows = zip(scored[places[:_EXTREMES]].tolist(), ordered.tolist(), strict=False)
        ends.append([examples.train(row, value, row in marked) for row, value in rows])
    asked = examples.query(sample.queries, query) if sample.has_queries else None
    strip = Strip(asked, ends[0], ends[1][::-1], tied, isinstance(examples, _Texts), mark)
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
        caption = _caption(self._classes["train"][row] if self._classes else label, label)
        return Example(self._content("train", row), row, caption, attribution, marked)

    def query(self, queries: Queries, place: int) -> Example:
        row = int(queries.ids[place])
        original = self._classes["pool"][row] if self._classes else queries.labels[place]
        return Example(self._content("pool", row), row, _caption(original, queries.targets[place]))

    @abstractmethod
    def _content(self, role: str, row: int) -> np.ndarray | str: ...


class _Texts(_Examples):
    @cached_property
    def _texts(self) -> dict[str, tuple[list[tuple[str, ...]], str]]:
        """For each role, the rows' strings and what goes between two of one row."""
        return {
            role: (rows.texts, " → " if rows.generates else " ‖ ")
            for role, rows in self._sets.items()
            if isinstance(rows, TextExamples)
        }

    def _content(self, role: str, row: int) -> str:
        texts, joint = self._texts[role]
        return joint.join(_shortened(text) for text in texts[row] if text)


def _shortened(text: str) -> str:
    """Cut the middle out of a long text, as the end of a prompt is what the answer follows."""
    half = _MAX_CHARACTERS // 2
    return text if len(text) <= _MAX_CHARACTERS else f"{text[:half]} […] {text[-half:]}"


class _Tensors(_Examples):
    def __init__(self, bench: LoadedBenchmark) -> None:
        super().__init__(bench)
        train = bench.data.train
        # One range for all images undoes their normalisation and keeps their contrast comparable.
        some = train.take(torch.linspace(0, len(train) - 1, 256).long())[0]
        channels = some.transpose(0, 1).reshape(some.shape[1], -1) if some.ndim == 4 else some
        self._low, self._high = (end.reshape(-1, 1, 1) for end in channels.aminmax(dim=-1))

    def _content(self, role: str, row: int) -> np.ndarray | str:
        inputs = self._sets[role][row][0]
        if inputs.ndim != 3 or len(inputs) not in (1, 3):
            values = [f"{value:.3g}" for value in inputs.flatten()[:12].tolist()]
            return ", ".join(values) + ", …" * (inputs.numel() > 12)
        image = ((inputs - self._low) / (self._high - self._low).clamp_min(1e-12)).clamp(0, 1)
        if (side := max(image.shape[1:])) > _MAX_SIDE:
            size = [max(1, length * _MAX_SIDE // side) for length in image.shape[1:]]
            image = torch.nn.functional.interpolate(image[None], size, mode="area")[0]
        return (255 * image).round().byte().permute(1, 2, 0).squeeze(2).contiguous().numpy()


def _caption(original: Tensor | float, used: Tensor | float) -> str:
    original, used = torch.as_tensor(original), torch.as_tensor(used)
    if used.ndim:
        return ""  # such as the tokens of an answer, which the text shows
    if used.is_floating_point():
        return f"{used:.3g}"
    return str(int(used)) if original == used else f"{int(original)}→{int(used)}"
