"""Attributions by way of the explanation cache."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from tdahub.benchmarks.core.method import Method
from tdahub.benchmarks.explain import published_explanations
from tdahub.benchmarks.explain.attribution import Attribution
from tdahub.benchmarks.explain.cache_key import Wanted, keyed_arguments, wanted_for
from tdahub.benchmarks.explain.cached_pass import place_for, read_pass, write_pass
from tdahub.errors import HubError
from tdahub.store.argument_hash import Arguments
from tdahub.store.code_hash import any_code_changes_itself, running
from tdahub.store.explanations import Entry, Folder, cache_folder, storing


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
        return self.use_cached_expl or self.explanations_repo is not None

    @contextmanager
    def running(self, method: Method) -> Iterator[None]:
        """Keep the entries of `method` through what it changes itself as it runs."""
        caches = self != Caching()
        objects = Arguments(keyed_arguments(method)).objects if caches else []
        # A direct run may come between two that use the cache.
        code = method.cls if caches or any_code_changes_itself() else None
        with running(code), running(*objects, files=True):
            yield

    def blocks(self, attribution: Attribution, caveats: list[str]) -> Iterator[Tensor]:
        """Return the consecutive ``[B, N]`` blocks of one pass: computed, cached or published.

        What may set stored ones apart from computed ones is added to `caveats`.
        """
        if self == Caching():
            return attribution.blocks()
        wanted = wanted_for(attribution, caveats)
        if self.reads:
            return self._read(wanted)
        return write_pass(wanted, self.cache_dir, attribution, reuse=False)

    def _read(self, wanted: Wanted) -> Iterator[Tensor]:
        with storing():
            if self.explanations_repo is not None:
                yield from published_explanations.published_pass(wanted, self.explanations_repo)
            else:
                yield from read_pass(wanted, self.cache_dir)


def explain(
    passes: Sequence[Attribution], cache_dir: Folder, destination: Destination | None = None
) -> Path:
    """Compute what the cache lacks, publish at any `destination`, and return the first entry."""
    # Whatever is refused, is so before any work: the arguments first, and then the repo.
    wanted = [wanted_for(attribution, []) for attribution in passes]
    repo = destination and published_explanations.destination(*destination)
    with Caching(cache_folder(cache_dir)).running(passes[0].method):
        for each, attribution in zip(wanted, passes, strict=True):
            for _ in write_pass(each, cache_dir, attribution, reuse=True):
                pass
    entries = [Entry(place_for(each, cache_dir)) for each in wanted]
    if destination and repo:
        try:
            with storing():
                published_explanations.push_entries(repo, entries, destination.version)
        except HubError as error:
            raise HubError(
                f"{error}\nThe explanations are cached: the same call again only pushes them."
            ) from None
    return entries[0].path
