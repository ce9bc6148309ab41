"""A model's outputs on a whole data set, and how good they are.

Where no objective is given, it is the default for the model and the data.
"""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from tdahub._randomness import permutation, seeded
from tdahub.config.training import Training
from tdahub.data.batches import Inputs, to_device
from tdahub.data.examples import Examples
from tdahub.data.text.examples import TextExamples
from tdahub.errors import ConfigError, DataError
from tdahub.objectives.base import FullObjective
from tdahub.objectives.classification import Classification
from tdahub.objectives.generation import Generation
from tdahub.objectives.resolving import default_objective, require_suited
from tdahub.training.batches import row_groups
from tdahub.training.devices import is_out_of_memory, repeatable
from tdahub.training.frozen import FrozenLayers
from tdahub.training.products import fast_products

_BATCH_SIZE = 256
_CHECKED_ROWS = 8
_PERPLEXITY_ROWS = 256

_Output = Callable[[nn.Module, Inputs, Tensor], Tensor]


def predict(model: nn.Module, data: Examples, objective: FullObjective | None = None) -> Tensor:
    """Return what the objective stores of the model's outputs, ``[N, ...]`` on the CPU.

    The model runs where it is, and is left in eval mode.
    """
    objective = objective or (Generation() if data.generates else Classification())
    return _over_rows(model, data, partial(_outputs, objective))


def correct(model: nn.Module, data: Examples, objective: FullObjective | None = None) -> Tensor:
    """Return ``[N]``: whether the likeliest class, or greedy decoding, gives the target."""
    return _over_rows(model, data, (objective or check_fit(model, data)).correct)


def accuracy(model: nn.Module, data: Examples, objective: FullObjective | None = None) -> float:
    return correct(model, data, objective).double().mean().item()


def quality(model: nn.Module, data: Examples, objective: FullObjective) -> dict[str, float]:
    """Return the objective's figures, such as ``accuracy``, ``perplexity``, ``r2`` or ``loss``."""
    targets = data.labels.cpu()
    if data.per_token:
        # A vocabulary head is slow, so evenly spaced rows stand for all.
        step = math.ceil(len(data) / _PERPLEXITY_ROWS) if data.generates else 1
        rows = torch.arange(0, len(data), step)
        data, targets = data.subset(rows), data.take(rows)[1]
    return objective.quality(predict(model, data, objective), targets)


def check_fit(
    model: nn.Module,
    data: Examples,
    recipe: Training | None = None,
    what: str = "training",
    *,
    objective: FullObjective | None = None,
) -> FullObjective:
    """Refuse a model, data and an objective that do not fit, and return the objective."""
    if not len(data):
        raise DataError("There are no examples to train on.")
    if recipe and recipe.augmentation and isinstance(data, TextExamples):
        raise ConfigError("training.augmentation changes images, and these rows are text.")
    if objective:
        require_suited(objective, data.generates)
    if data.generates:
        return objective or Generation()
    order = permutation(len(data), 0, "fit")
    with seeded(0, next(model.parameters()).device):
        outputs = predict(model, data.subset(order[:_CHECKED_ROWS]), objective)
    objective = objective or default_objective(outputs)
    if not objective.summarises:  # or else it checks each batch as it runs
        objective.check(outputs, data.labels[order], what)
    if not isinstance(data, TextExamples):
        inputs = to_device(data.take(order[:2])[0], next(model.parameters()).device)
        objective.check_model(model, inputs)
    return objective


def _over_rows(model: nn.Module, data: Examples, output: _Output) -> Tensor:
    device, rows = next(model.parameters()).device, torch.arange(len(data))
    size = None if isinstance(data, TextExamples) else _BATCH_SIZE
    groups = list(row_groups(model, data, rows, device, size))
    model.eval()
    blocks = []
    with repeatable(device), fast_products(model), torch.no_grad():
        frozen = FrozenLayers(model, data)
        for group in groups:
            batch, targets = data.take(group)
            with frozen.skipped(to_device(batch, device)) as inputs:
                blocks.append(output(model, inputs, targets.to(device)).cpu())
    return torch.cat(blocks)[torch.cat(groups).argsort()]


def _outputs(objective: FullObjective, model: nn.Module, inputs: Inputs, targets: Tensor) -> Tensor:
    try:
        outputs = objective.forward(model, inputs, targets)
    except (RuntimeError, ValueError, IndexError, TypeError) as error:
        if is_out_of_memory(error):
            raise
        shape = (inputs if isinstance(inputs, Tensor) else next(iter(inputs.values()))).shape[1:]
        raise ConfigError(
            f"The model cannot read inputs of shape {list(shape)}: {error}. "
            "Make model.args and the data agree. A denoiser needs `objective: diffusion`."
        ) from error
    if not isinstance(outputs, Tensor) or outputs.shape[:1] != (len(targets),):
        received = list(outputs.shape) if isinstance(outputs, Tensor) else type(outputs).__name__
        raise ConfigError(
            f"The model must return logits or other outputs [{len(targets)}, ...], not {received}."
        )
    return outputs
