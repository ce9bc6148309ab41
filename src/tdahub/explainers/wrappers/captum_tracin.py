"""Captum's TracIn, on any layers or on the last one's weights."""

from typing import Any

import torch
from torch import Tensor, nn

from tdahub.errors import ExplainerError
from tdahub.explainers.base import Checkpoints, LoadCheckpoint
from tdahub.explainers.budget import count
from tdahub.explainers.network import Layers
from tdahub.explainers.wrappers.base import Batch
from tdahub.explainers.wrappers.captum_gradients import CaptumGradients
from tdahub.objectives.own import PerExample
from tdahub.objectives.resolving import ObjectiveLike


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
        if final_fc_layer is not None and self._network.modules(final_fc_layer) != [last]:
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
