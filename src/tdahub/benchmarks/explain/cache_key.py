"""The record by which a pass is found in the explanation cache."""

import json
import sys
from typing import TYPE_CHECKING, Any

from tdahub.benchmarks.core.queries import Queries
from tdahub.benchmarks.explain.attribution import Method
from tdahub.benchmarks.results.provenance import described, qualified_name
from tdahub.explainers.construct import keywords
from tdahub.store.argument_hash import hash_arguments
from tdahub.store.explanation_key import Key, Record
from tdahub.store.manifest import hash_json
from tdahub.store.source_hash import hash_source
from tdahub.store.tensors import hash_tensors

if TYPE_CHECKING:
    from tdahub.benchmarks.benchmark import Benchmark


def record_for(
    bench: "Benchmark", method: Method, queries: Queries, seed: int, randomized: bool = False
) -> Record:
    card, task = bench.config, bench._task
    arguments = {
        name: value for name, value in (method.kwargs or {}).items() if name != "cache_dir"
    }
    # The name of a partial or a lambda says nothing of what it makes.
    factory: dict[str, Any] = {} if isinstance(method.cls, type) else {"<explainer>": method.cls}
    offered = {"training": card.training, **task.offered(bench._built)}
    taken = keywords(method.cls)[0] - arguments.keys()
    weights = bench._weights_hash(randomized)
    # Self-influence is of the training rows, whichever of them are then scored.
    drawn = task.passes != "self_influence"
    key = Key(
        name=card.explanations_group or card.id,
        model=hash_json([card.model.model_dump(mode="json"), weights]),
        training_data=bench._training_hash(),
        measurement=task.measurement,
        explainer=qualified_name(method.cls),
        expl_kwargs=hash_arguments(arguments | factory),
        offered=hash_arguments({name: offered[name] for name in offered.keys() & taken}),
        kind="randomized" if randomized else "queries" if drawn else "self_influence",
        max_eval_n=queries.max_eval_n if drawn else None,
        eval_seed=queries.eval_seed if drawn else None,
        split=queries.split if drawn else None,
        queries=hash_tensors(queries._tensors()),
        seed=seed,
    )
    source, state = hash_source(method.cls)
    return Record(
        benchmark=card.id,
        shape=(len(queries), len(bench.train_dataset)),
        expl_kwargs={name: _brief(value) for name, value in described(arguments).items()},
        source=source,
        state=state,
        python="{}.{}".format(*sys.version_info),
        key=key,
    )


def _brief(value: Any) -> Any:
    text = json.dumps(value)
    return json.loads(text) if len(text) <= 400 else f"<{type(value).__name__}>"
