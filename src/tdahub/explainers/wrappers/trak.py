"""TRAK, from the ``traker`` package."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from tdahub._progress import progress
from tdahub.errors import ExplainerError, suggest
from tdahub.explainers.base import Checkpoints, LoadCheckpoint
from tdahub.explainers.wrappers.base import Batch, LibraryExplainer
from tdahub.gradients.budget import count, positive
from tdahub.gradients.twin import Layers
from tdahub.objectives.classification import margins
from tdahub.objectives.resolving import ObjectiveLike
from tdahub.training.checkpoint_files import checkpoint_paths

_PROJECTORS = {"basic": "BasicProjector", "cuda": "CudaProjector", "noop": "NoOpProjector"}


class TRAK(LibraryExplainer):
    """traker's ``TRAKer``. Needs the ``trak`` extra.

    Parameters
    ----------
    proj_dim : int
    proj_type : {"normal", "rademacher"}
    projector : {"basic", "cuda", "noop"}
    lambda_reg : float, optional
        Added to the diagonal of ``XᵀX``. By default a millionth of its trace, just above the
        rounding errors of traker's float32 inverse; traker's own default is 0.
    layers : str or list of str, optional
        The modules whose parameters count. By default, all.
    grad_wrt : list of str, optional
        The same choice, by the names of parameters.
    ensemble : list of paths, optional
        Independent models to average over, in place of `model`.
    batch_size : int
        The least number of examples in a batch. More are taken as far as `memory_gb` allows,
        as traker draws its whole projection again for each batch.
    cache_dir : path, optional
        Where features are kept while the explainer lives: ``8 · N · proj_dim`` bytes a model.
    model_id, load_from_disk
        Without effect, as nothing is reused between explainers.
    """

    _extra = "trak"

    def __init__(
        self,
        model: nn.Module,
        train_dataset: Any,
        checkpoints: Checkpoints = None,
        checkpoints_load_func: LoadCheckpoint | None = None,
        *,
        proj_dim: int = 2048,
        proj_type: str = "normal",
        projector: str = "basic",
        lambda_reg: float | None = None,
        layers: Layers = None,
        grad_wrt: Sequence[str] | None = None,
        ensemble: Sequence[str | Path] | None = None,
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
        self._require_cross_entropy("TRAK", "KernelTRAK")
        trak, projectors = self._import("trak"), self._import("trak.projectors")
        if projector not in _PROJECTORS:
            raise ExplainerError(
                f"Unknown projector {projector!r}. {suggest(projector, _PROJECTORS)}"
            )
        if lambda_reg:
            positive("lambda_reg", lambda_reg)
        # traker differentiates every parameter, whichever it then keeps.
        model_size = sum(parameter.nbytes for parameter in self._model.parameters())
        fitting = min(2048, self._budget.bytes // (3 * model_size))
        self._size = max(fitting, count("batch_size", batch_size))
        self._keep_parameters(layers, grad_wrt)
        width = self._gradient_size() if projector == "noop" else count("proj_dim", proj_dim)
        self._budget.require(4 * 4 * width**2, "XᵀX and its inverse", "lower proj_dim")
        self._paths: list[Any] = checkpoint_paths(ensemble) or [None]
        with self._calling():
            self._require_functional()
            self._traker = trak.TRAKer(
                self._model,
                "image_classification",
                len(self._rows),
                self._scratch(cache_dir),
                device=str(self._device),
                projector=getattr(projectors, _PROJECTORS[projector])(
                    grad_dim=self._gradient_size(),
                    proj_dim=width,
                    seed=seed,
                    proj_type=projectors.ProjectionType(proj_type),
                    device=self._device,
                    max_batch_size=32,
                ),
                logging_level=logging.ERROR,
                use_half_precision=False,
                grad_wrt=list(self._trainable()),
            )
            weights = [self._featurize(index, lambda_reg) for index in range(len(self._paths))]
        self._weights = torch.stack(weights).mean(0) / len(weights)

    def _keep_parameters(self, layers: Layers, names: Sequence[str] | None) -> None:
        if names is not None:
            trainable = self._trainable()
            for name in set(names) - trainable.keys():
                raise ExplainerError(
                    f"grad_wrt names no trainable parameter {name!r}. {suggest(name, trainable)}"
                )
            for name, parameter in trainable.items():
                parameter.requires_grad_(name in names)
        self._keep_only(layers)

    def _select(self, index: int) -> dict[str, Any]:
        """Make one model of the ensemble traker's current one, and return its arrays."""
        self._load(self._model, self._paths[index])
        self._traker.load_checkpoint(self._model.state_dict(), model_id=index)
        return self._traker.saver.current_store

    @torch.no_grad()
    def _featurize(self, index: int, ridge: float | None) -> Tensor:
        """Compute one model's features, and return its ``1 − p`` of each example, ``[N]``."""
        traker, store = self._traker, self._select(index)
        with progress("TRAK features", len(self._rows)) as advance:
            for rows in self._rows.split(self._size):
                traker.featurize(self._take(rows), inds=rows.numpy())
                advance(len(rows))
        if ridge is None:
            ridge = 1e-6 * float(torch.as_tensor(store["grads"]).norm(dim=1).square().sum())
        traker.score_computer.lambda_reg = ridge
        traker.finalize_features([index])
        # Finalising frees the matrix, which a projector of a single block never draws again.
        if getattr(traker.projector, "num_blocks", None) == 1:
            traker.projector.generate_sketch_matrix(traker.projector.generator_states[0])
        return torch.tensor(store["out_to_loss"][:, 0])

    @torch.no_grad()
    def _attribute(self, queries: Batch, rows: Tensor) -> Tensor:
        traker, scores = self._traker, torch.zeros(len(queries[1]), len(rows))
        for index in range(len(self._paths)):
            features = torch.as_tensor(self._select(index)["features"][rows[0] : rows[-1] + 1])
            projected = []
            for batch in self._query_loader(queries, self._size):
                gradients = traker.gradient_computer.compute_per_sample_grad(batch)
                vectors = traker.projector.project(gradients, model_id=index)
                projected.append(vectors * self._from_margin(*batch)[:, None])
            scores.addmm_(torch.cat(projected).float().cpu(), features.T)
        return scores.mul_(self._weights[rows] / traker.normalize_factor)

    @torch.no_grad()
    def self_influence(self, batch_size: int = 32) -> Tensor:
        scores = torch.zeros(len(self._rows))
        for index in range(len(self._paths)):
            store = self._select(index)
            for rows in self._rows.split(self._size):
                products = (store["features"][rows.numpy()] * store["grads"][rows.numpy()]).sum(1)
                scores[rows] += torch.tensor(products) * self._from_margin(*self._take(rows)).cpu()
        return scores * self._weights

    def _from_margin(self, inputs: Tensor, targets: Tensor) -> Tensor:
        """Return ``[B]``: the derivative of the measurement by the margin, which traker uses."""
        if self._derivatives.measurement == "margin":
            return torch.ones_like(targets, dtype=torch.float32)
        return torch.sigmoid(-margins(self._model(inputs), targets)).float()
