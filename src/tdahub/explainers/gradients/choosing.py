"""From an explainer's `objective`, `measurement` and `loss_fn` to their derivatives."""

from tdahub.errors import ConfigError, ExplainerError
from tdahub.explainers.gradients import closed_forms
from tdahub.explainers.gradients.derivatives import Derivatives, as_explainer_error
from tdahub.explainers.network import Network
from tdahub.objectives.base import FullObjective
from tdahub.objectives.binary import Binary
from tdahub.objectives.classification import Classification
from tdahub.objectives.generation import Generation
from tdahub.objectives.own import PerExample
from tdahub.objectives.regression import Regression
from tdahub.objectives.replaced_loss import ReplacedLoss
from tdahub.objectives.resolving import (
    ObjectiveLike,
    default_objective,
    require_suited,
    resolve_objective,
)

# By an objective's class, and whether it has arguments. Any other is left to autograd.
_CLOSED_FORMS: dict[tuple[type, bool], type[Derivatives]] = {
    (Classification, False): closed_forms.Softmax,
    (Classification, True): closed_forms.WeightedSoftmax,
    (Binary, False): closed_forms.Logistic,
    (Regression, False): closed_forms.Squares,
    (Generation, False): closed_forms.Answers,
}


@as_explainer_error()
def derivatives_for(
    network: Network,
    objective: ObjectiveLike | None = None,
    measurement: str = "margin",
    loss_fn: PerExample | None = None,
) -> Derivatives:
    """Return the derivatives, once the objective is found to fit the network's sample."""
    outputs, targets = network.sample_outputs, network.sample_targets
    if objective is not None:
        chosen = resolve_objective(objective)
    else:
        chosen = Generation() if network.generates else default_objective(outputs)
    require_suited(chosen, network.generates)
    if loss_fn is not None:
        if network.generates:
            raise ExplainerError("loss_fn does not apply to generation, which has one loss.")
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
    derivatives = kind(network, chosen, chosen.measurement(measurement))
    derivatives.targets(network.sample, targets)
    return derivatives
