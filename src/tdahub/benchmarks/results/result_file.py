"""The stored form of results: JSON with a format version, checked when it is read."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError, model_validator

from tdahub.benchmarks.core.registry import find_task
from tdahub.benchmarks.core.verdict import Verdict
from tdahub.config import documents
from tdahub.config.names import suggest
from tdahub.errors import ConfigError, IntegrityError, MetricError
from tdahub.metrics.noise import Noise
from tdahub.metrics.outputs import SCORE
from tdahub.store.atomic import write_text

FORMAT_VERSION = 1


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False, defer_build=True)


class NoiseRecord(Record):
    """See `tdahub.metrics.noise.Noise`."""

    kind: Literal["subsets", "rows", "held_out"]
    parts: list[list[float]]
    counts: list[PositiveInt]


class KeyRecord(Record):
    """Where a key came from."""

    metric: str
    higher_is_better: bool | None
    params: dict[str, Any] = {}
    noise: NoiseRecord | None = None


class ResultRecord(Record):
    format_version: int = FORMAT_VERSION
    values: dict[str, float]
    ci: dict[str, tuple[float, float] | None]
    seconds: float
    setup_seconds: float | None = None
    seconds_per_query: float | None = None
    bench_id: str
    task: str
    label: str = ""  # the heading of its column, if that is not the task's
    ranked: bool
    fingerprint: str
    repo_id: str | None
    commit: str | None
    split: str
    max_eval_n: int | None
    eval_seed: int
    explainer: str | None = None
    expl_kwargs: dict[str, Any] = {}
    cached: bool = False
    models_trained: int | None = None
    caveats: list[str] = []
    repeats: int = 1
    reducer: str = "mean"
    seed: int | None = None
    trials: list[dict[str, Any]] = []
    at_edge: list[str] = []  # tuned arguments whose best value is the grid's least or greatest
    audit: Verdict | None = None
    tdahub_version: str
    query_ids: list[int]
    labels: list[int] | list[float]
    targets: list[int] | list[float]
    per_query: dict[str, list[float]]
    outputs: dict[str, KeyRecord]

    @model_validator(mode="after")
    def _parts_agree(self) -> Self:
        if not set(self.per_query) <= set(self.values) == set(self.ci) == set(self.outputs):
            raise ValueError("values, ci, outputs and per_query do not have the same keys")
        columns: list[list[Any]] = [self.labels, self.targets, *self.per_query.values()]
        if not self.query_ids or any(len(column) != len(self.query_ids) for column in columns):
            raise ValueError("labels, targets and per_query need one entry for each of query_ids")
        for key, output in self.outputs.items():
            if output.noise and not _fits(output.noise, len(self.query_ids)):
                raise ValueError(f"the noise of {key} does not fit the queries")
        return self

    @property
    def has_queries(self) -> bool:
        task = find_task(self.task)
        return task is None or task.passes[0].has_queries

    @property
    def merit(self) -> float:
        """The score, signed so that more is better."""
        return self.values[SCORE] * (-1 if self.outputs[SCORE].higher_is_better is False else 1)

    def column(self, key: str, *, by_query: bool = False) -> np.ndarray:
        if key not in self.values:
            raise MetricError(f"This result has no key {key!r}. {suggest(key, self.values)}")
        if key not in self.per_query:
            raise MetricError(f"On {self.task}, {key} is one number, with no value for each query.")
        if by_query and not self.has_queries:
            raise MetricError(f"{self.task} has no queries to tell apart.")
        return np.array(self.per_query[key])

    def pairs(self, key: str) -> bool:
        """Return whether two results' `key` can be set against each other within their noise."""
        return key in self.per_query or (key in self.outputs and bool(self.outputs[key].noise))

    def to_pair(self, key: str) -> np.ndarray:
        """Return the values of `key` in the order of the query ids, or else its one value."""
        if self.pairs(key) and key not in self.per_query:
            return np.array([self.values[key]])
        return self.column(key)[np.argsort(self.query_ids)]

    def noise(self, key: str) -> Noise | None:
        if (noise := self.outputs[key].noise) is None:
            return None
        return Noise(noise.kind, [np.array(part) for part in noise.parts], noise.counts)


def _fits(noise: NoiseRecord, n_queries: int) -> bool:
    sizes = {len(part) for part in noise.parts}
    if len(noise.parts) != len(noise.counts) or 0 in sizes:
        return False
    if noise.kind != "subsets":
        return len(noise.parts) == 2
    return len(sizes) == 1 and sum(noise.counts) == n_queries


class ComparisonRecord(Record):
    format_version: int = FORMAT_VERSION
    results: dict[str, dict[str, Any]]
    refusals: dict[str, str]
    baselines: list[str]
    reference: str | None


class SuiteRecord(Record):
    format_version: int = FORMAT_VERSION
    comparisons: dict[str, Annotated[list[dict[str, Any]], Field(min_length=1)]] = Field(
        min_length=1
    )


_Record = TypeVar("_Record", bound=Record)


def parse(cls: type[_Record], data: Any, where: str) -> _Record:
    kind = {ResultRecord: "result", SuiteRecord: "suite comparison"}.get(cls, "comparison")
    version = data.get("format_version") if isinstance(data, Mapping) else None
    if not isinstance(version, int):
        raise IntegrityError(f"{where} is not a {kind} of tdahub: it has no format_version.")
    if version > FORMAT_VERSION:
        raise IntegrityError(
            f"{where} has format_version {version}, and this tdahub reads up to {FORMAT_VERSION}. "
            "Upgrade tdahub."
        )
    try:
        return cls.model_validate(data)
    except ValidationError as error:
        fault = error.errors()[0]
        place = "".join(f"{part}: " for part in fault["loc"])
        raise IntegrityError(f"{where} is not a whole {kind}: {place}{fault['msg']}.") from None


def read_json(path: str | Path) -> Any:
    try:
        return documents.read_json(Path(path), max_bytes=documents.LARGE_JSON_BYTES)
    except ConfigError as error:
        raise IntegrityError(str(error)) from error


def write_json(data: Mapping[str, Any], path: str | Path | None) -> str:
    return write_output(json.dumps(data, allow_nan=False) + "\n", path)


def write_output(text: str, path: str | Path | None) -> str:
    """Return `text`, and write it to `path` if there is one."""
    if path is not None:
        try:
            write_text(Path(path), text)
        except OSError as error:
            raise IntegrityError(f"Cannot write {path}: {error.strerror}.") from error
    return text
