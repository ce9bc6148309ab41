"""From an explainer's `objective`, `measurement` and `loss_fn` to their derivatives."""

from torch import nn

from tdahub.errors import ConfigError, ExplainerError
from tdahub.gradients import closed_forms
from tdahub.gradients.derivatives import Derivatives
from tdahub.gradients.drawn import Denoising, Drawn, DrawnNetwork
from tdahub.gradients.network import Network, as_explainer_error
from tdahub.gradients.plain_run import full_precision, plain_run
from tdahub.models.lora import is_merged, refuse_dora
from tdahub.objectives.base import FullObjective
from tdahub.objectives.binary import Binary, MultiLabel
from tdahub.objectives.classification import Classification, refuse_softmax
from tdahub.objectives.diffusion import Diffusion
from tdahub.objectives.drawing import Drawing
from tdahub.objectives.generation import Generation
from tdahub.objectives.own import PerExample, ReplacedLoss
from tdahub.objectives.regression import Regression
from tdahub.objectives.resolving import (
    ObjectiveLike,
    default_objective,
    require_suited,
    resolve_objective,
)
from tdahub.objectives.tagging import Tagging

# By an objective's class, and whether it has arguments. Any other is left to autograd.
_CLOSED_FORMS: dict[tuple[type, bool], type[Derivatives]] = {
    (Classification, False): closed_forms.Softmax,
    (Classification, True): closed_forms.WeightedSoftmax,
    (Binary, False): closed_forms.Logistic,
    (Regression, False): closed_forms.Squares,
    (MultiLabel, False): closed_forms.Logistics,
    (Tagging, False): closed_forms.Positions,
}


@as_explainer_error()
@full_precision()
@plain_run()
def derivatives_for(
    network: Network,
    objective: ObjectiveLike | None = None,
    measurement: str = "margin",
    loss_fn: PerExample | None = None,
) -> Derivatives:
    """Return the derivatives, once the objective is found to fit the network's sample."""
    outputs, targets = network.sample_outputs, network.sample_targets
    _require_differentiable(network.model)
    if objective is not None:
        chosen = resolve_objective(objective)
    else:
        chosen = Generation() if network.generates else default_objective(outputs)
    if isinstance(chosen, Drawing):
        if loss_fn is not None or not isinstance(network, DrawnNetwork):
            raise ExplainerError(
                f"The objective {chosen.name} runs the model itself, so it takes no loss_fn, and "
                "needs one of tdahub's own gradient methods, such as KernelTRAK."
            )
        drawn = Denoising if isinstance(chosen, Diffusion) else Drawn
        return drawn(network, network.objective, chosen.measurement(measurement))
    require_suited(chosen, network.generates)
    if network.by_token and not isinstance(chosen, Generation | Tagging):
        raise ExplainerError("The model gives each token a class. Pass objective='tagging'.")
    if loss_fn is not None:
        if network.by_token:
            raise ExplainerError(f"loss_fn does not apply to {chosen.name} on text.")
        original: FullObjective | None = chosen
        if objective is None:
            try:
                chosen.check(outputs, targets)
                chosen.check_model(network.model, network.sample)
            except ConfigError:
                original = None
        chosen = ReplacedLoss(loss_fn, original)
    chosen.check_model(network.model, network.sample)
    kind = _CLOSED_FORMS.get((type(chosen), bool(chosen.args)), Derivatives)
    if network.by_token:
        kind = closed_forms.Answers
    derivatives = kind(network, chosen, chosen.measurement(measurement))
    derivatives.targets(network.sample, targets)
    if isinstance(derivatives, closed_forms.Softmax):
        refuse_softmax(outputs)
    return derivatives


def _require_differentiable(model: nn.Module) -> None:
    """Refuse a model in which a part of the gradient would be wrong, or 0 though it counts."""
    for name, parameter in model.named_parameters():
        if parameter.is_complex() and parameter.requires_grad:
            raise ExplainerError(
                f"The parameter {name} is complex, and gradients are taken in real ones. Freeze "
                "it, or store it as torch.view_as_real gives it."
            )
    for name, layer in model.named_modules():
        if type(layer).__module__.startswith("torch.ao.nn.quantized"):
            raise ExplainerError(
                f"The layer {name} is quantized, so no gradient passes through it. Explain the "
                "model as it was before quantization."
            )
    refuse_dora(model)
    if is_merged(model):
        raise ExplainerError(
            "The model's adapter is merged, so no gradient reaches it. Call unmerge_adapter()."
        )
