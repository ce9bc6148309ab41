"""What review found: the entries that it accepted, and their scores."""

from pydantic import Field

from tdahub.config.strict import Strict
from tdahub.leaderboard.storage.formats import Arguments, Document, Hash, Submission

Interval = tuple[float, float]


class Accepted(Strict):
    """A submission as it was reviewed. Who sent it comes from the Hub or the file system."""

    submission: Submission
    author: str
    pull: int
    commit: str
    date: str
    attempts: int
    since: dict[str, int]  # the pull request that first brought each benchmark's present file


class Row(Strict):
    """On a sealed benchmark `score` is the sealed one. A suite's rows have no `sha256`."""

    name: str
    rank: int | None
    score: float
    ci: Interval | None
    public_score: float | None = None
    public_ci: Interval | None = None
    flagged: bool = False
    baseline: bool = False
    sha256: Hash | None = None
    beaten_by: str | None = None  # beyond noise, by this name of the rank above
    constant: bool | None = None  # all its attributions are equal
    arguments: Arguments | None = None  # of a baseline: those of the best of its family


class Ranking(Strict):
    rows: list[Row] = Field(default_factory=list)
    noise_ceiling: float | None = None


class Ledger(Document):
    """``scores.json``, which only review writes. `board` is the key of the pins it was made for."""

    board: Hash
    entries: dict[str, Accepted] = Field(default_factory=dict)  # by folder
    benchmarks: dict[str, Ranking] = Field(default_factory=dict)
    suites: dict[str, Ranking] = Field(default_factory=dict)  # by kind
