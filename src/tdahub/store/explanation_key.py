"""What a cached pass is of, and the words for how two passes differ."""

import re
from typing import Annotated, Any, Literal

from pydantic import Field

from tdahub.config.strict import Strict
from tdahub.store.manifest import hash_json

FORMAT_VERSION = 3
Text = Annotated[str, Field(pattern=r"^[^\x00-\x1f\x7f-\x9f]*$", max_length=500)]


class Key(Strict):
    """Everything that attributions depend on. Hashes stand for what is large."""

    name: Text  # the explanations_group, else the benchmark's id
    model: Text
    training_data: Text
    measurement: Text
    explainer: Text  # the registered name of a built-in one, else module and class
    expl_kwargs: Text
    offered: Text  # the recipe and the ensemble, for explainers that take them
    kind: Literal["queries", "self_influence", "randomized", "tokens"]
    max_eval_n: int | None
    eval_seed: int | None
    split: Text | None
    queries: Text
    seed: int

    @property
    def digest(self) -> str:
        return hash_json(self.model_dump())

    @property
    def folder_name(self) -> str:
        explainer = re.sub(r"[^A-Za-z0-9_]", "", self.explainer.rpartition(".")[2])[:40]
        return f"{self.name}-{explainer}-{self.digest[:16]}"

    def unequal(self, other: "Key") -> list[str]:
        """Return the parts that differ."""
        mine, theirs = (
            dict(key) | {"explainer": _one_name(key.explainer)} for key in (self, other)
        )
        return [part for part in mine if mine[part] != theirs[part]]

    def differing(self, other: "Key") -> list[str]:
        """Return the parts that differ, less those that only follow from another."""
        parts = self.unequal(other)
        causes = {"queries": {"max_eval_n", "eval_seed", "split", "kind"}, "offered": {"explainer"}}
        if "randomized" in (self.kind, other.kind):
            causes["model"] = {"kind"}
        return [part for part in parts if not causes.get(part, set()) & set(parts)]


class Record(Strict):
    """The content of ``explanations_config.yaml``."""

    format_version: int = FORMAT_VERSION
    benchmark: Text  # the member of the group that made the pass
    shape: tuple[int, int]
    expl_kwargs: dict[str, Any]  # for people; the key has their hash
    source: Text  # a hash of the explainer's code, as this version of Python compiles it
    python: Text
    # More than one, if the pass was resumed at another.
    batch_sizes: list[int] = Field(default=[], max_length=1000)
    # Whether the code began the pass with changes that it had made to itself in an earlier run.
    carried: bool = False
    doubts: list[Text] = Field(default=[])  # the explainer's own, of these attributions
    key: Key
    # Of format 1, whose hashes of code are not comparable.
    state: Text = Field(default="", exclude=True)

    def caveats(self, cached: "Record", unread: str) -> list[str]:
        """Say why a `cached` pass may not be what this run, with code `unread`, would compute."""
        found = []
        if cached.format_version == 1:
            what = "code and the objects given to it" if self.key.unequal(cached.key) else "code"
            found.append(f"its {what} cannot be checked, as the cache entry has format 1")
        elif cached.source != self.source:
            doubt = f", or Python has ({cached.python} then)" * (cached.python != self.python)
            found.append(f"its code has changed since the attributions were cached{doubt}")
        elif unread:
            found.append(f"its code cannot be checked in full, as it uses {unread}")
        if cached.carried:
            found.append(
                "it was cached after its code had changed its own values in an earlier run"
            )
        if cached.batch_sizes not in ([], self.batch_sizes):
            then, now = (" and ".join(map(str, each.batch_sizes)) for each in (cached, self))
            found.append(f"it was cached in batches of {then}, and this run has {now}")
        return found

    def differences(self, cached: "Record") -> str:
        """Say how this run differs from a `cached` one."""
        hashed = {
            "model": "the model (its architecture or checkpoints)",
            "training_data": "the training data",
            "queries": "the queries (their inputs or targets)",
            "offered": "the training recipe or ensemble that the explainer is given",
            "expl_kwargs": "expl_kwargs (the content of a tensor, module, function or file)",
        }
        if self.expl_kwargs != cached.expl_kwargs:
            hashed["expl_kwargs"] = _both("expl_kwargs", self.expl_kwargs, cached.expl_kwargs)
        labels = {"name": "the benchmark id or explanations_group", "kind": "the kind of pass"}
        return "; ".join(
            hashed.get(part)
            or _both(labels.get(part, part), getattr(self.key, part), getattr(cached.key, part))
            for part in self.key.differing(cached.key)
        )

    def contradicts(self, cached: "Record") -> bool:
        """Return whether the two are of one group, and yet of other models, data or queries."""
        if self.key.name != cached.key.name or self.benchmark == cached.benchmark:
            return False
        shared = {"model", "training_data", "measurement", "queries"}
        return bool(shared & set(self.key.differing(cached.key)))


def _one_name(explainer: str) -> str:
    """Spell a built-in explainer one way. Older entries name it by its module and its class."""
    if "." in explainer and not explainer.startswith("tdahub.explainers."):
        return explainer
    return explainer.rpartition(".")[2].replace("_", "").lower()


def _both(part: str, asked: object, cached: object) -> str:
    return f"{part} ({asked!r:.200} here, {cached!r:.200} there)"
