"""Kronfluence's influence functions with Kronecker-factored curvature."""

import dataclasses
import logging
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from tdahub.errors import ExplainerError
from tdahub.explainers.base import Checkpoints, LoadCheckpoint
from tdahub.explainers.wrappers.base import Batch, LibraryExplainer
from tdahub.gradients.budget import count
from tdahub.gradients.closed_forms import Softmax
from tdahub.gradients.twin import Layers, agree
from tdahub.objectives.resolving import ObjectiveLike

_NAME = "tdahub"
_SPLIT_SCORES = (
    "compute_per_module_scores",
    "compute_per_token_scores",
    "aggregate_query_gradients",
    "aggregate_train_gradients",
)


class Kronfluence(LibraryExplainer):
    """Kronfluence's ``Analyzer``, on Linear and Conv2d layers. Needs the ``kronfluence`` extra.

    Parameters
    ----------
    layers : str or list of str, optional
        The modules whose parameters count. By default, all that Kronfluence supports.
    factor_args, score_args : dict or Kronfluence's own classes, optional
        Its ``FactorArguments`` (the strategy is "ekfac" by default) and ``ScoreArguments``.
    task_module : kronfluence.Task, optional
        Replaces the loss, the measurement and `layers`. Its batches are
        ``(inputs, labels)``, and a positive score lowers its measurement.
    batch_size : int
        The least number of examples in a batch. More are taken as far as `memory_gb` allows.
    cache_dir : path, optional
        Where factors are kept while the explainer lives.
    model_id, load_from_disk
        Without effect, as nothing is reused between explainers.
    """

    _extra = "kronfluence"

    def __init__(
        self,
        model: nn.Module,
        train_dataset: Any,
        checkpoints: Checkpoints = None,
        checkpoints_load_func: LoadCheckpoint | None = None,
        *,
        layers: Layers = None,
        factor_args: Any = None,
        score_args: Any = None,
        task_module: Any = None,
        batch_size: int = 1,
        cache_dir: str | Path | None = None,
        model_id: str | None = None,
        load_from_disk: bool = False,
        objective: ObjectiveLike | None = None,
        measurement: str = "margin",
        seed: int = 0,
        device: str | torch.device | None = None,
        memory_gb: float = 1.0,
    ) -> None:
        given = model, train_dataset, checkpoints, checkpoints_load_func
        super().__init__(
            *given,
            device=device,
            objective=objective,
            measurement=measurement,
            seed=seed,
            memory_gb=memory_gb,
        )
        library = self._import("kronfluence")
        self._keep_only(layers)
        tracked = self._keep_supported((nn.Linear, nn.Conv2d))
        self.query_block_size = self._gradients_that_fit(512)
        self._size = max(self.query_block_size, count("batch_size", batch_size))
        task = task_module or self._task(library.Task, tracked)
        with self._calling():
            factors = _arguments(library.FactorArguments, factor_args)
            expected = self._probe_gradients(self._lowered) @ self._probe_gradients(self._loss).T
            self._scores = _arguments(library.ScoreArguments, score_args)
            self._scores.use_measurement_for_self_influence = True
            for key in _SPLIT_SCORES:
                if getattr(self._scores, key):
                    raise ExplainerError(f"Attributions are [Q, N]: drop {key} from score_args.")
            # Its state is shared by the process, and would keep the first analyzer's device.
            self._import("kronfluence.utils.state").State._reset_state()
            self._analyzer = library.Analyzer(
                _NAME,
                library.prepare_model(self._model, task),
                task,
                cpu=self._device.type == "cpu",
                log_level=logging.ERROR,
                disable_tqdm=True,
                output_dir=self._scratch(cache_dir),
            )
            if task_module is None:
                self._check(expected, library.FactorArguments(strategy="identity"))
            self._analyzer.fit_all_factors(
                _NAME, self._read_rows(), self._size, factor_args=factors
            )

    def _task(self, base: Any, tracked: list[str]) -> Any:
        derivatives, prepare = self._derivatives, self._network.prepared
        objective = derivatives.objective

        class KronfluenceTask(base):
            def compute_train_loss(self, batch: Batch, model: Any, sample: bool = False) -> Tensor:
                outputs, targets = model(prepare(batch[0])), derivatives.targets(*batch)
                if sample and isinstance(derivatives, Softmax):
                    targets = torch.multinomial(outputs.detach().softmax(-1), 1).squeeze(-1)
                elif sample:  # No targets can be drawn, but this has the same curvature.
                    flat = outputs.reshape(len(targets), -1)
                    signs = 2 * torch.randint_like(flat, 2) - 1
                    return (
                        flat * derivatives.random_hessian_factor(flat.detach(), targets, signs)
                    ).sum()
                return objective.loss(outputs, targets).sum()

            def compute_measurement(self, batch: Batch, model: Any) -> Tensor:
                # Kronfluence scores how far an example lowers this.
                outputs, targets = model(prepare(batch[0])), derivatives.targets(*batch)
                return -objective.measured(outputs, targets, derivatives.measurement).sum()

            def get_influence_tracked_modules(self) -> list[str]:
                return tracked

        return KronfluenceTask()

    def _check(self, expected: Tensor, identity: Any) -> None:
        """Refuse a model on which Kronfluence, without curvature, disagrees with autograd."""
        inputs, labels = self._probe
        probe, size = TensorDataset(inputs, labels), len(labels)
        self._analyzer.fit_all_factors("probe", probe, size, factor_args=identity)
        self._analyzer.compute_pairwise_scores("probe", "probe", probe, probe, size, size)
        scores = self._analyzer.load_pairwise_scores("probe")["all_modules"]
        if not agree(scores, expected.cpu()):
            raise ExplainerError(
                "Kronfluence's gradients differ from autograd's on this model. It mishandles "
                "grouped convolutions, partly frozen layers and weights that are used twice. "
                "Leave those out with layers=, or use EKFAC."
            )

    def _attribute(self, queries: Batch, rows: Tensor) -> Tensor:
        self._analyzer.compute_pairwise_scores(
            _NAME,
            _NAME,
            TensorDataset(*queries),
            self._read_rows(),
            self._size,
            self._size,
            score_args=self._scores,
            overwrite_output_dir=True,
        )
        # Indexing copies the scores out of the file, which the next call overwrites.
        return self._analyzer.load_pairwise_scores(_NAME)["all_modules"][:, rows]

    def self_influence(self, batch_size: int = 32) -> Tensor:
        with self._calling():
            self._analyzer.compute_self_scores(
                _NAME,
                _NAME,
                self._read_rows(),
                self._size,
                score_args=self._scores,
                overwrite_output_dir=True,
            )
            return self._analyzer.load_self_scores(_NAME)["all_modules"].clone()


def _arguments(cls: Any, given: Any) -> Any:
    try:
        return dataclasses.replace(given) if isinstance(given, cls) else cls(**(given or {}))
    except TypeError as error:
        raise ExplainerError(f"Cannot make Kronfluence's {cls.__name__}: {error}.") from None
