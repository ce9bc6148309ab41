"""What LDS and leave-one-out share: models retrained at build time, some of them sealed."""

from collections.abc import Mapping
from dataclasses import replace
from statistics import fmean
from typing import Any, TypeVar

import torch
from torch import Tensor

from tdahub.benchmarks.core.queries import Queries
from tdahub.benchmarks.core.stages import Additions, Build, BuildOptions, Built, Prepared
from tdahub.benchmarks.core.task_data import Tensors
from tdahub.benchmarks.tasks.causal.base import RetrainingTask, RunArgs
from tdahub.benchmarks.tasks.causal.seal import Vault, open_vault, read_seal, unseal
from tdahub.data.table import Table
from tdahub.errors import ConfigError
from tdahub.metrics import SubsetTruth
from tdahub.store.tensors import hash_tensors, load_tensors, save_tensors
from tdahub.training.plan import Plan
from tdahub.training.retraining import Retraining, Subsets
from tdahub.training.subset_cache import shared_cache_root

SUBSETS = "subsets.safetensors"
# The roles of retrained models. Masks and seeds derive from these words, so they never change.
PUBLIC, SEALED = "subset", "sealed subset"

_Args = TypeVar("_Args", bound=RunArgs)


class StoredSubsets(RetrainingTask[_Args]):
    retrains = True
    # The argument that counts the sealed subsets.
    sealed_key: str

    def families(self, rows: int) -> list[Subsets]:
        """Return the subsets of `rows` training rows, with those of the role `PUBLIC`."""
        raise NotImplementedError

    def sealed_family(self, rows: int, secret: int) -> Subsets:
        raise NotImplementedError

    def keep_weights(self, build: Build, plan: Plan) -> None:
        """Write those of the finished models into the bundle that the card wants there."""

    def choose(self, tables: Mapping[str, Table]) -> Tensors:
        self.families(len(tables["train"]))  # refused before anything is trained
        return {}

    def plan(self, prepared: Prepared, options: BuildOptions, *, dry: bool = False) -> Plan:
        return self._plan(prepared.retraining(), self._vault(options, dry))

    def extend(self, build: Build) -> Additions:
        additions = super().extend(build)
        vault, retraining = self._vault(build.options), build.retraining()
        if build.user.train_fn:
            # No hash sees all that a function does. What it made of the whole data shows more.
            main = hash_tensors(build.model.state_dict())
            retraining = replace(retraining, origin={**retraining.origin, "main": main})
        plan = self._plan(retraining, vault)
        plan.run(plan.jobs(), build.options.workers)
        truth = self._to_store(plan.truth(PUBLIC), build)
        save_tensors(build.folder / SUBSETS, truth)
        self.keep_weights(build, plan)
        if vault:
            vault.seal(self._to_store(plan.truth(SEALED), build), build.folder)
        return replace(additions, notes={"subset_models": _quality(truth["logits"], build)})

    def ground_truth(self, built: Built, queries: Queries) -> SubsetTruth:
        return self._truth_of(built.once(_public_subsets), built, queries)

    def seal(self, built: Built) -> str | None:
        return read_seal(built.bundle) if self._seals else None

    def sealed_truth(self, built: Built, queries: Queries, sealed_dir: Any = None) -> SubsetTruth:
        if not self._seals:
            return super().sealed_truth(built, queries)
        return self._truth_of(unseal(built.bundle, sealed_dir), built, queries)

    @property
    def _seals(self) -> bool:
        return bool(getattr(self.args, self.sealed_key))

    def _plan(self, retraining: Retraining, vault: Vault | None) -> Plan:
        rows = len(retraining.train)
        families = dict.fromkeys(self.families(rows), shared_cache_root())
        if vault:
            families[self.sealed_family(rows, vault.secret)] = vault.cache_root
        return Plan(retraining, families)

    def _vault(self, options: BuildOptions, dry: bool = False) -> Vault | None:
        """Return the place of the sealed truth, if the card has any."""
        if self._seals:
            return open_vault(options.destination, options.sealed_dir, create=not dry)
        if options.sealed_dir:
            raise ConfigError(
                f"A sealed_dir is given, but {self.card.id} seals nothing. "
                f"Set task_args.{self.sealed_key}."
            )
        return None

    def _to_store(self, subsets: Tensors, build: Build) -> Tensors:
        """Add the outcomes under a user's objective, so that scoring does not need its code."""
        if (objective := build.objective).given is objective:
            return subsets
        outcomes = objective.outcomes(subsets["logits"].clone(), build.data.pool.labels)
        return {**subsets, "outcomes": outcomes}

    def _truth_of(self, stored: Tensors, built: Built, queries: Queries) -> SubsetTruth:
        if "outcomes" in stored:
            outcomes = stored["outcomes"][:, :, queries.ids]
        else:
            outputs, name = stored["logits"][:, :, queries.ids], self.measurement(built.objective)
            outcomes = built.objective.outcomes(outputs, queries.targets, name)
        return SubsetTruth(stored["masks"].clone(), outcomes)


def _quality(outputs: Tensor, build: Build) -> dict[str, float]:
    """Summarise how good the models are that gave `outputs` ``[S, M, P, ...]`` on the pool."""
    rows = torch.arange(len(build.data.eval))
    targets = build.data.eval.take(rows)[1]
    models = [build.objective.quality(each[rows], targets) for each in outputs.flatten(0, 1)]
    return {"count": len(models)} | {
        f"{word}_{figure}": summary([model[figure] for model in models])
        for figure in models[0]
        for word, summary in (("mean", fmean), ("lowest", min), ("highest", max))
    }


def _public_subsets(built: Built) -> Tensors:
    return load_tensors(built.bundle.file(SUBSETS))
