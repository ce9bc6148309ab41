"""Attributions by way of the explanation cache."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from tdahub.benchmarks.explain import published_explanations
from tdahub.benchmarks.explain.attribution import Attribution
from tdahub.benchmarks.explain.cache_key import record_for
from tdahub.benchmarks.explain.cached_pass import place_for, read_pass, write_pass
from tdahub.errors import HubError
from tdahub.store.explanations import Entry, Folder, storing


class Destination(NamedTuple):
    repo_id: str
    version: str | None = None
    private: bool | None = None
    token: str | None = None


@dataclass(frozen=True)
class Caching:
    """Where attributions are kept or read. By default they are computed, and not kept."""

    cache_dir: Folder = None
    use_cached_expl: bool = False
    explanations_repo: str | None = None

    @property
    def reads(self) -> bool:
        return bool(self.use_cached_expl or self.explanations_repo)

    def blocks(self, attribution: Attribution) -> Iterator[Tensor]:
        """Return the consecutive ``[B, N]`` blocks of one pass: computed, cached or published."""
        if self == Caching():
            return attribution.blocks()
        record = record_for(attribution)
        if self.explanations_repo is not None:
            return published_explanations.published_pass(record, self.explanations_repo)
        if self.use_cached_expl:
            return read_pass(record, self.cache_dir)
        return write_pass(record, self.cache_dir, attribution.blocks, reuse=False)


def explain(
    passes: Sequence[Attribution], cache_dir: Folder, destination: Destination | None = None
) -> Path:
    """Compute what the cache lacks, publish at any `destination`, and return the first entry."""
    # Whatever is refused, is so before any work: the arguments first, and then the repo.
    records = [record_for(attribution) for attribution in passes]
    repo = destination and published_explanations.destination(*destination)
    for record, attribution in zip(records, passes, strict=True):
        for _ in write_pass(record, cache_dir, attribution.blocks, reuse=True):
            pass
    entries = [Entry(place_for(record, cache_dir)) for record in records]
    if destination and repo:
        try:
            with storing():
                published_explanations.push_entries(repo, entries, destination.version)
        except HubError as error:
            raise HubError(
                f"{error}\nThe explanations are cached: the same call again only pushes them."
            ) from None
    return entries[0].path
