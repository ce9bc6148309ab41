"""The record by which a pass is found in the explanation cache."""

import json
import sys
import warnings
from dataclasses import dataclass
from typing import Any

from tdahub.benchmarks.core.method import Method
from tdahub.benchmarks.core.provenance import described, qualified_name
from tdahub.benchmarks.explain.attribution import SPEED_ONLY, Attribution
from tdahub.evaluators.base import BatchEvaluator
from tdahub.evaluators.generative_model import GenerativeModel
from tdahub.explainers.construct import keywords
from tdahub.explainers.registry import builtin_name
from tdahub.store.code_hash import Arguments, hash_arguments, read_code
from tdahub.store.explanation_key import Key, Record
from tdahub.store.explanations import Entry
from tdahub.store.manifest import hash_json
from tdahub.store.tensors import hash_tensors

# What explainers are made of, in tdahub.
_PACKAGES = [
    f"tdahub.{name}" for name in ("explainers", "gradients", "training", "objectives", "models")
]


@dataclass(frozen=True)
class Wanted:
    """The pass that a run asks for. Reading or resuming an entry adds to `caveats`."""

    record: Record
    unread: str  # what of the explainer's code has no hash
    of_code: set[str]  # the parts of the key that hold hashes of code
    caveats: list[str]
    with_memory: str  # the hash of all the arguments, by which older entries are keyed

    def take(self, entry: Entry) -> Entry:
        """Return `entry`, with a warning for each reason to doubt it as this run's pass."""
        for caveat in self.record.caveats(entry.record, self.unread):
            self.caveats.append(caveat)
            warnings.warn(
                f"The entry {entry.path.name} may not be what {self.record.key.explainer} computes "
                f"now: {caveat}. To renew it, evaluate with cache_dir alone.",
                stacklevel=2,
            )
        for finding in entry.record.doubts:
            self.caveats.append(finding)
            warnings.warn(f"Of the entry {entry.path.name}: {finding}.", stacklevel=2)
        return entry

    def excused(self, entry: Entry) -> set[str]:
        """Return the parts of the key that cannot be compared with those of `entry`."""
        parts = self.of_code if entry.record.format_version == 1 else set()
        return (
            parts | {"expl_kwargs"} if entry.record.key.expl_kwargs == self.with_memory else parts
        )

    def may_be(self, entry: Entry) -> bool:
        """Return whether `entry` agrees with this pass in all that can be compared."""
        mine, other = self.record, entry.record
        parts = set(mine.key.unequal(other.key))
        described = not parts or mine.expl_kwargs == other.expl_kwargs
        return parts <= self.excused(entry) and described and mine.shape == other.shape


def keyed_arguments(method: Method) -> dict[str, Any]:
    given = {name: value for name, value in (method.kwargs or {}).items() if name != "cache_dir"}
    # The name of a partial or a lambda says nothing of what it makes.
    return given if isinstance(method.cls, type) else given | {"<explainer>": method.cls}


def wanted_for(attribution: Attribution, caveats: list[str]) -> Wanted:
    bench, method, queries = attribution.bench, attribution.method, attribution.queries
    card, task, kind = bench.card, bench.task, attribution.kind
    given = keyed_arguments(method)
    arguments = whole = Arguments(given)
    if builtin_name(method.cls) and given.keys() & SPEED_ONLY:
        arguments = Arguments({name: given[name] for name in given if name not in SPEED_ONLY})
    offered: dict[str, Any] = {"training": card.training, "trainer": [card.training, card.seed]}
    offered |= task.offered(bench)
    if task.fresh_runs:  # This decides the default of Unrolled's members.
        offered["members"] = "for fresh runs"
    taken = keywords(method.cls)[0] - (method.kwargs or {}).keys()
    weights = task.model_hash(bench, kind) + (" before training" if method.untrained else "")
    # Self-influence is of the training rows, whichever of them are then scored.
    draw = {name: value if kind.has_queries else None for name, value in vars(queries.draw).items()}
    key = Key(
        name=card.explanations_group or card.id,
        model=hash_json([card.model.model_dump(mode="json"), weights]),
        training_data=bench.data.train.content_hash(),
        measurement=task.measurement(bench.objective),
        explainer=builtin_name(method.cls) or qualified_name(method.cls),
        expl_kwargs=arguments.digest,
        offered=hash_arguments({name: offered[name] for name in offered.keys() & taken}),
        kind=kind.kind,
        **draw,
        queries=hash_tensors(queries.tensors()),
        seed=attribution.seed,
    )
    source, unread, carried = read_code(method.cls, _PACKAGES)
    batched = len(queries) if kind.has_queries else len(bench.data.train)
    record = Record(
        benchmark=card.id,
        shape=(len(queries), kind.width(bench)),
        expl_kwargs={name: _brief(value) for name, value in described(method.kwargs).items()},
        source=source,
        python="{}.{}".format(*sys.version_info),
        batch_sizes=[min(method.queries_at_once, batched)],
        carried=carried or arguments.carried,
        key=key,
    )
    of_code = {"expl_kwargs"} if arguments.objects else set()
    if not isinstance(bench.user.evaluator, BatchEvaluator | GenerativeModel | None):
        of_code.add("model")
    return Wanted(record, unread, of_code, caveats, whole.digest)


def _brief(value: Any) -> Any:
    text = json.dumps(value)
    return json.loads(text) if len(text) <= 400 else f"<{type(value).__name__}>"
