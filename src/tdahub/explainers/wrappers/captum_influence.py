"""Captum's gradient methods: TracIn, and influence functions by Arnoldi's iteration."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from tdahub.errors import ExplainerError
from tdahub.explainers.base import Checkpoints, LoadCheckpoint
from tdahub.explainers.wrappers.base import Batch, LibraryExplainer
from tdahub.gradients.budget import count, positive
from tdahub.gradients.factory import derivatives_for
from tdahub.gradients.twin import Layers, modules_of
from tdahub.models.isolation import isolated
from tdahub.objectives.own import PerExample
from tdahub.objectives.resolving import ObjectiveLike


class _Loss:
    """Per-example losses, summed or not. Captum reads `reduction` to know which."""

    def __init__(self, function: PerExample, summed: bool) -> None:
        self._function = function
        self.reduction = "sum" if summed else "none"

    def __call__(self, logits: Tensor, labels: Tensor) -> Tensor:
        losses = self._function(logits, labels)
        return losses.sum() if self.reduction == "sum" else losses


class CaptumGradients(LibraryExplainer):
    _extra = "captum"

    def _losses(self, test_loss_fn: PerExample | None, *, summed: bool) -> dict[str, Any]:
        """Return Captum's two losses. It scores how far an example lowers the second."""
        lowered = self._lowered
        if test_loss_fn is not None:
            lowered = derivatives_for(self._network, loss_fn=test_loss_fn).objective.loss
        return {"loss_fn": _Loss(self._loss, summed), "test_loss_fn": _Loss(lowered, summed)}

    def _gradient_options(
        self, test_loss_fn: PerExample | None, hooks: bool | None
    ) -> tuple[dict[str, Any], int]:
        """Return the arguments for per-example gradients, and the batch size that suits them."""
        layers = self._whole_layers()
        # Asking for the quick gradients where they are wrong gets the plain ones.
        hooks = hooks is not False and self._hooks_are_exact(layers)
        options = {"layers": layers, "sample_wise_grads_per_batch": hooks}
        # Without hooks, each example of a batch costs a backward pass over all of it.
        size = self._gradients_that_fit(256 if hooks else 8)
        return {**options, **self._losses(test_loss_fn, summed=hooks)}, size

    def _whole_layers(self) -> list[str] | None:
        """Return the trainable modules, or None for all. Captum would thaw a frozen parameter."""
        trainable = self._trainable().keys()
        if len(trainable) == len(list(self._model.parameters())):
            return None
        layers = list(dict.fromkeys(name.rpartition(".")[0] for name in trainable))
        for layer in layers:
            parameters = list(self._model.get_submodule(layer).parameters())
            if not all(parameter.requires_grad for parameter in parameters):
                raise ExplainerError(
                    f"Captum takes whole modules, and {layer!r} is partly frozen. "
                    "Name others with layers=."
                )
        return layers

    def _hooks_are_exact(self, layers: list[str] | None) -> bool:
        """Say whether Captum's quick gradients are right, as they are for some layers only."""
        try:
            tracin = self._import("captum.influence").TracInCP(
                isolated(self._model),
                self._loader(self._rows[:1], 1),
                [0],
                lambda *_: 1.0,
                layers,
                _Loss(self._derivatives.objective.measure, summed=True),
                sample_wise_grads_per_batch=True,
            )
            quick = tracin.compute_intermediate_quantities(self._take(self._rows[:4]))
        except (RuntimeError, AssertionError, AttributeError, LookupError):
            return False
        exact = self._probe_gradients()
        return quick.shape == exact.shape and bool((quick - exact).norm() <= 1e-5 * exact.norm())


class _CaptumTracIn(CaptumGradients):
    _class: type
    _options: dict[str, Any]
    _size: int

    def _tracin(self, rows: Tensor) -> Any:
        # Captum refuses None as a checkpoint, so it is given their positions.
        paths: list[Any] = self.checkpoints or [None]
        return self._class(
            model=self._model,
            train_dataset=self._loader(rows, self._size),
            checkpoints=list(range(len(paths))),
            checkpoints_load_func=lambda model, index: self._load(model, paths[index]),
            **self._options,
        )


class CaptumTracInCP(_CaptumTracIn):
    """Captum's ``TracInCP``. Needs the ``captum`` extra.

    Parameters
    ----------
    layers : str or list of str, optional
        The modules whose parameters count. By default, all.
    loss_fn, test_loss_fn : callable, optional
        By default the objective's loss, and minus the measurement.
    batch_size : int
        The least number of examples in a batch. More are taken as far as `memory_gb` allows.
    sample_wise_grads_per_batch : bool, optional
        Captum's quick gradients, which are used where they are exact unless this is False.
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
        sample_wise_grads_per_batch: bool | None = None,
        objective: ObjectiveLike | None = None,
        measurement: str = "margin",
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
            memory_gb=memory_gb,
        )
        self._class = self._import("captum.influence").TracInCP
        self._keep_only(layers)
        with self._calling():
            self._options, size = self._gradient_options(test_loss_fn, sample_wise_grads_per_batch)
        self._size = max(size, count("batch_size", batch_size))
        self.query_block_size = self._gradients_that_fit(512, copies=2 + len(self.checkpoints))

    def _attribute(self, queries: Batch, rows: Tensor) -> Tensor:
        return self._tracin(rows).influence(self._query_loader(queries, self._size))


class CaptumTracInCPFast(_CaptumTracIn):
    """Captum's ``TracInCPFast``: the last layer's weights, without its bias.

    Needs the ``captum`` extra.

    Parameters
    ----------
    final_fc_layer : str, optional
        The linear layer that gives the logits. By default, the last one called.
    loss_fn, test_loss_fn : callable, optional
        By default the objective's loss, and minus the measurement.
    batch_size : int
        The least number of examples in a batch; 512 are taken anyway.
    """

    def __init__(
        self,
        model: nn.Module,
        train_dataset: Any,
        checkpoints: Checkpoints = None,
        checkpoints_load_func: LoadCheckpoint | None = None,
        *,
        final_fc_layer: str | None = None,
        loss_fn: PerExample | None = None,
        test_loss_fn: PerExample | None = None,
        batch_size: int = 1,
        vectorize: bool = False,
        objective: ObjectiveLike | None = None,
        measurement: str = "margin",
        device: str | torch.device | None = None,
    ) -> None:
        given = model, train_dataset, checkpoints, checkpoints_load_func
        super().__init__(
            *given, device=device, objective=objective, loss_fn=loss_fn, measurement=measurement
        )
        self._class = self._import("captum.influence").TracInCPFast
        last = self._network.last_linear("Use CaptumTracInCP.")
        # Captum would multiply this layer's inputs by the gradient at the logits all the same.
        if final_fc_layer is not None and modules_of(self._model, final_fc_layer) != [last]:
            raise ExplainerError(
                f"final_fc_layer must be the last linear layer, which {final_fc_layer!r} is not. "
                "For other layers, use CaptumTracInCP."
            )
        self._model.requires_grad_(False)
        losses = self._losses(test_loss_fn, summed=True)
        self._options = {"final_fc_layer": last, "vectorize": vectorize, **losses}
        self._size = max(512, count("batch_size", batch_size))

    def _attribute(self, queries: Batch, rows: Tensor) -> Tensor:
        return self._tracin(rows).influence(queries)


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
