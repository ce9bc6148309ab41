"""Captum's influence functions in the Hessian's leading eigenvectors."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from tdahub.errors import ExplainerError
from tdahub.explainers.base import Checkpoints, LoadCheckpoint
from tdahub.explainers.budget import count, positive
from tdahub.explainers.network import Layers
from tdahub.explainers.wrappers.base import Batch
from tdahub.explainers.wrappers.captum_gradients import CaptumGradients
from tdahub.objectives.own import PerExample
from tdahub.objectives.resolving import ObjectiveLike


class CaptumArnoldi(CaptumGradients):
    """Captum's ``ArnoldiInfluenceFunction``, at the final model. Needs the ``captum`` extra.

    Parameters
    ----------
    layers : str or list of str, optional
        The modules whose parameters count. By default, all.
    loss_fn, test_loss_fn : callable, optional
        By default the objective's loss, and minus the measurement.
    batch_size : int
        The least number of examples in a batch. More are taken as far as `memory_gb` allows.
    precompute_data_ratio : float
        The share of the training set, drawn under `seed`, that the Hessian is summed over.
    sample_wise_grads_per_batch : bool, optional
        Captum's quick gradients, which are used where they are exact unless this is False.
    projection_dim, arnoldi_dim, arnoldi_tol, hessian_reg, hessian_inverse_tol, projection_on_cpu
        Captum's, with its defaults.
    """

    def __init__(
        self,
        model: nn.Module,
        train_dataset: Any,
        checkpoints: Checkpoints = None,
        checkpoints_load_func: LoadCheckpoint | None = None,
        *,
        layers: Layers = None,
        loss_fn: PerExample | None = None,
        test_loss_fn: PerExample | None = None,
        batch_size: int = 1,
        precompute_data_ratio: float = 1.0,
        sample_wise_grads_per_batch: bool | None = None,
        projection_dim: int = 50,
        arnoldi_dim: int = 200,
        arnoldi_tol: float = 0.1,
        hessian_reg: float = 1e-3,
        hessian_inverse_tol: float = 1e-4,
        projection_on_cpu: bool = True,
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
            loss_fn=loss_fn,
            measurement=measurement,
            seed=seed,
            memory_gb=memory_gb,
        )
        core = self._import("captum.influence._core.arnoldi_influence_function")
        if positive("precompute_data_ratio", precompute_data_ratio) > 1:
            raise ExplainerError(
                f"precompute_data_ratio is a share, at most 1, not {precompute_data_ratio}."
            )
        self._keep_only(layers)
        vectors = count("arnoldi_dim", arnoldi_dim) + count("projection_dim", projection_dim)
        self._budget.require(
            vectors * self._gradient_size() * self._network.dtype.itemsize,
            "its Krylov basis",
            "name fewer layers",
        )
        sampled = max(1, int(len(self._rows) * precompute_data_ratio))
        # The rows that quanda takes under this seed, so that the two give the same scores.
        shuffled = torch.randperm(len(self._rows), generator=torch.Generator().manual_seed(seed))
        hessian_rows = shuffled[:sampled]
        with self._calling():
            self._require_functional()
            options, size = self._gradient_options(test_loss_fn, sample_wise_grads_per_batch)
            self._size = max(size, count("batch_size", batch_size))
            try:
                self._arnoldi = core.ArnoldiInfluenceFunction(
                    self._model,
                    self._loader(self._rows, self._size),
                    None,
                    lambda *_: 1.0,
                    hessian_dataset=self._loader(hessian_rows, max(256, self._size)),
                    projection_dim=projection_dim,
                    seed=seed,
                    arnoldi_dim=arnoldi_dim,
                    arnoldi_tol=arnoldi_tol,
                    hessian_reg=hessian_reg,
                    hessian_inverse_tol=hessian_inverse_tol,
                    projection_on_cpu=projection_on_cpu,
                    **options,
                )
            except Exception as error:
                # Captum reports a flat Hessian as a bare Exception.
                if type(error) is not Exception:
                    raise
                raise ExplainerError(
                    f"CaptumArnoldi found no curvature ({error}). "
                    "Lower arnoldi_tol, or raise precompute_data_ratio."
                ) from error

    @cached_property
    def _embeddings(self) -> Tensor:
        """``[N, projection_dim]``, which Captum's `influence` would compute at every call."""
        return self._arnoldi.compute_intermediate_quantities(self._arnoldi.train_dataloader)

    def _attribute(self, queries: Batch, rows: Tensor) -> Tensor:
        loader = self._query_loader(queries, self._size)
        embedded = self._arnoldi.compute_intermediate_quantities(loader, test=True)
        return embedded @ self._embeddings[rows].T
