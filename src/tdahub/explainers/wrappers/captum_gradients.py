"""Losses and per-example gradients, as Captum's gradient methods want them."""

from typing import Any

from torch import Tensor

from tdahub.errors import ExplainerError
from tdahub.explainers.gradients.choosing import derivatives_for
from tdahub.explainers.wrappers.base import LibraryExplainer
from tdahub.models.isolation import isolated
from tdahub.objectives.own import PerExample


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
