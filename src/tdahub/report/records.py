"""What a report shows, as plain data."""

from dataclasses import dataclass, field

import numpy as np


@dataclass(frozen=True)
class Estimate:
    """A number and, if it has one, its 95 % interval."""

    value: float
    interval: tuple[float, float] | None = None


@dataclass(frozen=True)
class Entry:
    """One explainer on one benchmark: its numbers by key, or else why it refused."""

    name: str
    values: dict[str, Estimate] = field(default_factory=dict)
    seconds: float | None = None
    rank: int | None = None
    gap: Estimate | None = None  # its score less that of the first entry, paired
    baseline: bool = False
    refusal: str | None = None
    curves: dict[str, dict[float, Estimate]] = field(default_factory=dict)  # by key, then by x
    caveats: tuple[str, ...] = ()  # why the score is in doubt
    setup_seconds: float | None = None
    seconds_per_query: float | None = None
    models: int = 0  # trained or replayed
    at_edge: tuple[str, ...] = ()  # arguments that were tuned to an end of their grid

    @property
    def score(self) -> Estimate | None:
        return self.values.get("score")


@dataclass(frozen=True)
class Audited:
    """The verdict of a benchmark's audit, and its reasons in one text."""

    passed: bool
    reason: str


@dataclass(frozen=True)
class Scores:
    """The entries of one benchmark, best first if it is ranked."""

    bench_id: str
    task: str
    label: str  # a column heading of a few letters
    measure: str  # what the score is, in words
    ranked: bool
    entries: list[Entry]
    sample: str  # what was scored, such as "200 test queries"
    fingerprint: str
    commit: str | None = None
    metric: str = "score"  # the name of the official metric
    remarks: list[str] = field(default_factory=list)
    axes: tuple[str, str] | None = None  # of the entries' curves
    seeds: int = 1  # of the card, whose scores are pooled. The fingerprint is the first one's.
    audit: Audited | None = None

    @property
    def keys(self) -> list[str]:
        """Every key that some entry has, the official score first."""
        keys = dict.fromkeys(key for entry in self.entries for key in entry.values)
        return sorted(keys, key=lambda key: key != "score")


@dataclass(frozen=True, eq=False)
class Series:
    """One explainer's points in a plot: `x` and `y` are ``[P]``."""

    name: str
    x: np.ndarray
    y: np.ndarray


@dataclass(frozen=True, eq=False)
class Scatter:
    """A panel for each explainer, and what its axes show."""

    panels: list[Series]
    predicted: str
    measured: str


@dataclass(frozen=True, eq=False)
class Detection:
    """Share of flipped labels found against share of rows inspected."""

    curves: list[Series]
    flipped_share: float


@dataclass(frozen=True, eq=False)
class Example:
    """An example to look at: a uint8 ``[H, W]`` or ``[H, W, 3]`` image, or text."""

    content: np.ndarray | str
    row: int
    label: str
    attribution: float | None = None
    planted: bool = False  # shown with its strip's mark
    hit: bool | None = None  # of a highest example: whether the truth wants it for this query


@dataclass(frozen=True)
class Strip:
    """A query beside its extreme training examples. Self-influence has no query."""

    query: Example | None
    top: list[Example]  # highest first
    bottom: list[Example]  # lowest last
    tied: bool = False  # examples that are not shown have the same attribution as some that are
    prose: bool = False  # the examples are text to read, and take a line each
    mark: str = "planted"
    relevant: int = 0  # how many training rows would be hits


@dataclass(frozen=True)
class Section:
    """All that a report holds on one benchmark. Galleries are by explainer."""

    scores: Scores
    detection: Detection | None = None
    scatter: Scatter | None = None
    galleries: dict[str, list[Strip]] = field(default_factory=dict)
    description: str | None = None  # the card's
