"""The record by which a pass is found in the explanation cache."""

import json
import sys
from typing import Any

from tdahub.benchmarks.core.provenance import described, qualified_name
from tdahub.benchmarks.explain.attribution import Attribution
from tdahub.explainers.construct import keywords
from tdahub.store.argument_hash import hash_arguments
from tdahub.store.explanation_key import Key, Record
from tdahub.store.manifest import hash_json
from tdahub.store.source_hash import hash_source
from tdahub.store.tensors import hash_tensors


def record_for(attribution: Attribution) -> Record:
    bench, method, queries = attribution.bench, attribution.method, attribution.queries
    card, task, kind = bench.card, bench.task, attribution.kind
    arguments = {
        name: value for name, value in (method.kwargs or {}).items() if name != "cache_dir"
    }
    # The name of a partial or a lambda says nothing of what it makes.
    factory: dict[str, Any] = {} if isinstance(method.cls, type) else {"<explainer>": method.cls}
    offered = {"training": card.training, **task.offered(bench)}
    taken = keywords(method.cls)[0] - arguments.keys()
    weights = task.model_hash(bench, kind)
    # Self-influence is of the training rows, whichever of them are then scored.
    draw = {name: value if kind.has_queries else None for name, value in vars(queries.draw).items()}
    key = Key(
        name=card.explanations_group or card.id,
        model=hash_json([card.model.model_dump(mode="json"), weights]),
        training_data=bench.data.train.content_hash(),
        measurement=task.measurement(bench.objective),
        explainer=qualified_name(method.cls),
        expl_kwargs=hash_arguments(arguments | factory),
        offered=hash_arguments({name: offered[name] for name in offered.keys() & taken}),
        kind=kind.kind,
        **draw,
        queries=hash_tensors(queries.tensors()),
        seed=attribution.seed,
    )
    source, state = hash_source(method.cls)
    return Record(
        benchmark=card.id,
        shape=(len(queries), len(bench.data.train)),
        expl_kwargs={name: _brief(value) for name, value in described(arguments).items()},
        source=source,
        state=state,
        python="{}.{}".format(*sys.version_info),
        key=key,
    )


def _brief(value: Any) -> Any:
    text = json.dumps(value)
    return json.loads(text) if len(text) <= 400 else f"<{type(value).__name__}>"
