"""The files of a board: what it pins, what an entry says of itself, and what review found."""

import hashlib
import json
import math
import re
import tempfile
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, TypeVar

from pydantic import AfterValidator, Field, StringConstraints, field_validator

from tdahub.config.dataset import Name
from tdahub.config.documents import LARGE_JSON_BYTES, check_bytes, check_size, parse_json
from tdahub.config.strict import Strict
from tdahub.errors import ConfigError, IntegrityError
from tdahub.results.verdict import Outcome
from tdahub.store.manifest import format_version, hash_json

# Each version only added keys that may be left out, so an earlier file is read as it is.
FORMAT_VERSION = 4
BOARD, SCORES, ENTRY = "board.json", "scores.json", "entry.json"
MAX_BENCHMARKS = 64  # an entry is one commit
BASELINE = " (baseline)"


def _check_hash(text: str) -> str:
    if not re.fullmatch("[0-9a-f]{64}", text):
        raise ValueError("it must be a SHA-256, as 64 hex digits in lower case")
    return text


Interval = tuple[float, float]
Hash = Annotated[str, AfterValidator(_check_hash)]
Line = Annotated[str, StringConstraints(max_length=300)]
Kind = Literal["sealed", "retrained", "open", "diagnostic"]


class Rejection(IntegrityError):
    """A submission is at fault, and not the board, the network or the reviewer's machine."""


class Document(Strict):
    MAX_BYTES: ClassVar[int] = LARGE_JSON_BYTES

    format_version: int = Field(default=FORMAT_VERSION, ge=1)

    def to_bytes(self) -> bytes:
        return json.dumps(self.model_dump(), indent=1, allow_nan=False).encode() + b"\n"


_Document = TypeVar("_Document", bound=Document)


class Pull(NamedTuple):
    number: int
    author: str
    url: str


class Tree(ABC):
    """The files of the board at one `revision`, or of a pull request with those it `changed`."""

    revision: str
    sizes: dict[str, int]
    changed: Collection[str] = ()  # added, edited or deleted

    @abstractmethod
    def sha256(self, name: str) -> str: ...

    @abstractmethod
    def fetch(self, name: str, target: Path) -> None:
        """Copy a file to `target`, where nobody else can change it."""

    def url(self, name: str) -> str | None:
        """Return where a browser gets a file, if that is the same from everywhere."""
        return None

    @contextmanager
    def copy_of(self, name: str) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(prefix="tdahub-") as scratch:
            self.fetch(name, path := Path(scratch, Path(name).name))
            yield path

    def read(self, name: str, kind: type[_Document]) -> _Document:
        try:
            check_bytes(self.sizes[name], name, kind.MAX_BYTES)
            with self.copy_of(name) as path:
                data = parse_json(path.read_bytes(), name, max_bytes=kind.MAX_BYTES)
            format_version(data, FORMAT_VERSION, name)
            return kind.parse(data | {"format_version": FORMAT_VERSION}, name)
        except ConfigError as error:
            raise IntegrityError(str(error)) from None


class Pin(Strict):
    """One version of one benchmark, and the queries that every entry answers."""

    id: Name
    task: str
    summary: str
    kind: Kind
    fingerprint: Hash
    seal: Hash | None  # the fingerprint leaves it out
    repo_id: str | None
    commit: str | None
    # Up to format 2, the keeper's path of a local build. It is read, and never written again.
    copied_from: str | None = Field(default=None, exclude=True)
    max_eval_n: int | None
    eval_seed: int
    query_ids: list[int]
    shape: list[int] = Field(max_length=3)
    # These only describe it, and may change on a board that has scores.
    description: str | None = None
    k: list[int] = Field(default_factory=list)  # how many top rows its metric looks at
    audit: Outcome | None = None

    @property
    def max_bytes(self) -> int:
        """The limit on a file of attributions: float64, the ids and a header."""
        return 8 * (math.prod(self.shape) + len(self.query_ids)) + 4096

    @property
    def key(self) -> str:
        """A hash of everything that a score depends on, besides the attributions."""
        return hash_json([self.id, self.kind, self.fingerprint, self.seal, self.query_ids])

    def other_version(self, fingerprint: str, what: str) -> str:
        return (
            f"{what} is for another version of {self.id}: its fingerprint is {fingerprint[:12]}, "
            f"and the board pins {self.fingerprint[:12]}. `tdahub export BOARD` writes that one."
        )


class Board(Document):
    title: Line
    location: Line | None = None  # what submitters call the board
    install: Line | None = None  # what they give to pip
    benchmarks: list[Pin] = Field(min_length=1, max_length=MAX_BENCHMARKS)

    @property
    def pins(self) -> dict[str, Pin]:
        return {pin.id: pin for pin in self.benchmarks}

    @property
    def key(self) -> str:
        return hash_json([pin.key for pin in self.benchmarks])


class EntryFile(Strict):
    """An entry's attributions for one benchmark."""

    fingerprint: Hash
    sha256: Hash
    seconds: float | None = Field(None, ge=0, le=1e10)
    setup_seconds: float | None = Field(None, ge=0, le=1e10)  # a part of `seconds`


def _check_plain(values: dict[str, Any]) -> dict[str, Any]:
    try:
        check_size(values, "it")
        return json.loads(json.dumps(values, allow_nan=False, ensure_ascii=False).encode())
    except (ConfigError, TypeError, ValueError) as error:
        raise ValueError(f"it must be plain JSON with finite numbers: {error}") from None


Arguments = Annotated[dict[str, Any], AfterValidator(_check_plain)]


class Invocation(Strict):
    """How `submit` ran an explainer. No command is stored: a visitor's shell would trust it."""

    explainer: Annotated[Line, StringConstraints(pattern=r"^\w[\w.]*(:[\w.]+)?$")]
    arguments: Arguments
    seed: int
    batch_size: int | None


class Description(Strict):
    """What a submitter says. It is shown as self-reported, and no score depends on it."""

    name: str = Field(min_length=1, max_length=80)
    method: str | None = Field(None, max_length=2000)
    hyperparameters: Arguments = Field(default_factory=dict)
    code_url: Line | None = None
    versions: dict[Line, Line] = Field(default_factory=dict)
    hardware: Line | None = None
    models_trained: int | None = Field(None, ge=0, le=10**9)

    @field_validator("name")
    @classmethod
    def _check_name(cls, name: str) -> str:
        if not name.isprintable():
            raise ValueError("it must be one line, with no invisible characters")
        if BASELINE.strip() in _folded(name):
            raise ValueError(f"{BASELINE.strip()} is kept for the board's own baselines")
        return " ".join(name.split())

    @property
    def folder(self) -> str:
        """Names that differ only in case share a folder, so one cannot pass for the other."""
        name = _folded(self.name)
        if re.fullmatch(r"[a-z0-9]+([._-][a-z0-9]+)*", name) and not name.endswith(".git"):
            return f"entries/{name}"
        words = "-".join(re.findall("[a-z0-9]+", name))[:40] or "entry"
        return f"entries/{words}--{hashlib.sha256(name.encode()).hexdigest()[:12]}"


def _folded(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold()


class Submission(Description, Document):
    """``entry.json``."""

    MAX_BYTES: ClassVar[int] = 32 * 1024

    attributions: dict[Name, EntryFile] = Field(min_length=1)
    run: Invocation | None = None

    def file(self, bench_id: str) -> str:
        return f"{self.folder}/{bench_id}.safetensors"

    @property
    def files(self) -> list[str]:
        return [f"{self.folder}/{ENTRY}", *map(self.file, self.attributions)]


class Accepted(Strict):
    """A submission as it was reviewed. Who sent it comes from the Hub or the file system."""

    submission: Submission
    author: str
    pull: int
    commit: str
    date: str
    attempts: int
    since: dict[str, int]  # the pull request that first brought each benchmark's present file


class LedgerRow(Strict):
    """On a sealed benchmark `score` is the sealed one. Only an entry has a `sha256`."""

    name: str
    rank: int | None
    worst_place: int | None = None  # that the paired tests allow; from format 4
    score: float
    ci: Interval | None
    public_score: float | None = None
    public_ci: Interval | None = None
    flagged: bool = False
    baseline: bool = False
    stored: str | None = None  # if the benchmark holds this result: the tdahub that computed it
    sha256: Hash | None = None
    beaten_by: str | None = None  # up to format 2
    constant: bool | None = None  # all its attributions are equal
    arguments: Arguments | None = None  # of a baseline or a stored result
    caveats: list[str] | None = None


class Ranking(Strict):
    rows: list[LedgerRow] = Field(default_factory=list)
    noise_ceiling: float | None = None


class Ledger(Document):
    """``scores.json``, which no submitter writes. `board` is the key of the pins it is for."""

    board: Hash
    entries: dict[str, Accepted] = Field(default_factory=dict)  # by folder
    benchmarks: dict[str, Ranking] = Field(default_factory=dict)
    # Up to format 3, means over the benchmarks of one kind. They are never written again.
    suites: dict[str, Ranking] | None = Field(default=None, exclude=True)
