"""What LDS and leave-one-out share: models retrained at build time, some of them sealed."""

from collections.abc import Mapping
from itertools import islice
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor, nn

from tdahub.benchmarks.core.rows import Queries, Tensors
from tdahub.benchmarks.core.stages import Additions, Build, BuildOptions, Built, Prepared
from tdahub.benchmarks.tasks.causal.base import RetrainingTask, RunArgs
from tdahub.data.table import Table
from tdahub.metrics import SubsetTruth
from tdahub.store.seal import Vault, open_vault
from tdahub.store.tensors import load_tensors, save_tensors
from tdahub.training.predict import predict
from tdahub.training.retraining import Retraining, Run
from tdahub.training.scheduler import shared_cache
from tdahub.training.subsets import Subsets

SUBSETS = "subsets.safetensors"
# The roles of retrained models. Masks and seeds derive from these words, so they never change.
PUBLIC, SEALED = "subset", "sealed subset"
# Of a model with more outputs for a row than this, only the measurements are stored.
_MAX_LOGITS = 32

_Args = TypeVar("_Args", bound=RunArgs)


class StoredSubsets(RetrainingTask[_Args]):
    retrains = True

    def families(self, rows: int) -> list[Subsets]:
        """Return the subsets of `rows` training rows, with those of the role `PUBLIC`."""
        raise NotImplementedError

    def sealed_family(self, rows: int, secret: int) -> Subsets:
        raise NotImplementedError

    def keep_model(self, build: Build, model: nn.Module, family: Subsets, number: int) -> None:
        """Write the model of a family's run into the bundle, if the family keeps its weights."""
        raise NotImplementedError

    def choose(self, tables: Mapping[str, Table]) -> Tensors:
        self.families(len(tables["train"]))  # refused before anything is trained
        return {}

    def runs(self, prepared: Prepared, options: BuildOptions, *, dry: bool = False) -> list[Run]:
        families = self._runs(prepared.retraining(), self._vault(options, dry))
        return [run for runs in families.values() for run in runs]

    def extend(self, build: Build) -> Additions:
        additions = super().extend(build)
        vault, scheduler = self._vault(build.options), build.scheduler()
        families = self._runs(scheduler.retraining, vault)
        outcomes = scheduler.outcomes([run for runs in families.values() for run in runs])
        truths = {}
        for family, runs in families.items():
            outputs = []
            for number, outcome in enumerate(islice(outcomes, len(runs))):
                outputs.append(outcome.outputs)
                if family.keep_weights:
                    model = scheduler.retraining.model_of(outcome)
                    self.keep_model(build, model, family, number)
            if family.purpose in (PUBLIC, SEALED):
                truths[family.purpose] = self._to_store(runs[: family.count], outputs, build)
        save_tensors(build.folder / SUBSETS, truths[PUBLIC])
        if vault:
            vault.seal(truths[SEALED], build.folder)
        return additions

    def ground_truth(self, built: Built, queries: Queries) -> SubsetTruth:
        stored = built.once(_public_subsets)
        return built.subset_truth(stored, queries, self.measurement(built.objective))

    def _runs(self, retraining: Retraining, vault: Vault | None) -> dict[Subsets, list[Run]]:
        rows = len(retraining.train)
        caches: dict[Subsets, Path] = dict.fromkeys(self.families(rows), shared_cache())
        if vault:
            caches[self.sealed_family(rows, vault.secret)] = vault.cache_root
        query = retraining.queries.subset(torch.tensor([0]))
        width = predict(retraining.fresh_model(0), query, retraining.objective).numel()
        return {
            family: family.runs(cache, width <= _MAX_LOGITS) for family, cache in caches.items()
        }

    def _vault(self, options: BuildOptions, dry: bool = False) -> Vault | None:
        """Return the place of the sealed truth, if the card has any."""
        if not self.seals:
            return None
        return open_vault(options.destination, options.sealed_dir, create=not dry)

    def _to_store(self, runs: list[Run], outputs: list[Tensor], build: Build) -> Tensors:
        """Return the masks of one seed's `runs`, and the `outputs` of all seeds' as ``[S, M]``."""
        objective, stacked = build.objective, torch.stack(outputs).unflatten(0, (-1, len(runs)))
        truth = {"masks": torch.stack([run.mask for run in runs])}
        if not runs[0].keep_logits:
            column = objective.measurements.index(self.measurement(objective))
            return truth | {"outcomes": stacked[..., column]}
        if objective.given is not objective:  # so that scoring does not need the user's code
            truth["outcomes"] = objective.outcomes(stacked.clone(), build.data.pool.labels)
        return truth | {"logits": stacked}


def _public_subsets(built: Built) -> Tensors:
    return load_tensors(built.bundle.file(SUBSETS))
